# The plan links nothing, which keeps it free of I/O.
plan = declare_dependency(
  link_with: static_library(
    'plan',
    [
      'plan/balance.c', 'plan/buckets.c', 'plan/lanes.c', 'plan/order.c', 'plan/pack_size.c',
      'plan/packs.c', 'plan/permutation.c', 'plan/pool.c', 'plan/portions.c', 'plan/read_ahead.c',
      'plan/reads.c', 'plan/schedule.c',
    ],
    include_directories: root,
  ),
  include_directories: root,
)

# Each folder may include only those above it. docs/architecture.md says what each is for.
modules = {
  'base': ['budget', 'files', 'guard', 'numa', 'shared_memory', 'task', 'thread_pool', 'watchdog'],
  'kernels': [
    'decode', 'decode_avx2', 'decode_avx512', 'decode_neon', 'gather', 'gather_avx2',
    'gather_avx512', 'gather_neon', 'transpose', 'transpose_avx512',
  ],
  'segment': ['appender', 'block_reader', 'segments', 'uring'],
  'index': ['index', 'lmdb_check', 'schema', 'totals'],
  'dataset': ['dataset', 'policy', 'reader', 'samples', 'table', 'versions'],
  'log': ['commit_log', 'cursors', 'evicted_keys', 'retention', 'seek_points'],
  'write': [
    'builder', 'chunker', 'draft', 'fingerprint', 'leases', 'omissions', 'pending_keys',
    'write_batch', 'writer',
  ],
  'remote': ['fetcher', 'local_cache', 'parts', 'remote', 'transfer'],
  'snapshot': [
    'eligible', 'metas', 'mock', 'snapshot', 'storage_order', 'stored', 'subset', 'sums',
  ],
  'catalog': ['dataset_open', 'store', 'store_root', 'summary'],
  'select': [
    'composite', 'composite_blocks', 'join', 'join_checks', 'join_fields', 'join_meta', 'mixture',
    'pairing', 'view_files', 'views',
  ],
  'cache': [
    'arena', 'block_cache', 'block_load', 'block_sets', 'block_table', 'cache_client',
    'reservation', 'uring_loads',
  ],
  'stream': [
    'activity', 'batch_source', 'field_reader', 'picks', 'repeats', 'request', 'scheduler',
  ],
  'stream/rows': ['batch', 'open', 'read_ahead', 'stored_rows'],
  'stream/samples': [
    'batch', 'buckets', 'collate', 'draws', 'labels', 'open', 'packs', 'patch', 'plan_cache',
    'read_ahead', 'remote', 'slot',
  ],
  'stream/follow': ['log_slice', 'open', 'windows'],
  'tasks': [
    'compact', 'fragmentation', 'payload_sorter', 'repair', 'shuffle', 'shuffle_quality', 'sorter',
    'spill', 'statistics',
  ],
  'session': [
    'access', 'accounts', 'admission', 'dataset_ref', 'joins', 'log', 'session', 'stream_input',
  ],
  'reports': ['dataset', 'plan', 'status', 'verify'],
  'requests': [
    'dispatch', 'inspect', 'manage', 'read', 'remote', 'rewrite', 'sample', 'statistics', 'stream',
    'write',
  ],
  'server': ['config', 'connection', 'flags', 'jobs', 'listener', 'server', 'supervisor'],
}
sources = []
foreach folder, names : modules
  foreach name : names
    sources += folder / name + '.c'
  endforeach
endforeach

subdir('index')
server_needs = [plan, proto, cc.find_library('m')]
foreach name : ['lmdb', 'jansson', 'libuv', 'inih', 'libsystemd', 'liburing', 'numa']
  server_needs += libraries[name]
endforeach
server = declare_dependency(
  link_with: static_library(
    'server',
    [sources, records],
    implicit_include_directories: false,
    dependencies: server_needs,
  ),
  sources: records[1],
  dependencies: server_needs,
)

program_folder = get_option('bindir')
if for_wheel
  python = import('python').find_installation(pure: false)
  program_folder = python.get_install_dir() / 'latentd' / 'bin'
endif

daemon = executable(
  'latentd',
  'server/main.c',
  dependencies: server,
  install: true,
  install_dir: program_folder,
)
