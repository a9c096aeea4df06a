records = custom_target(
  input: 'records.proto',
  output: ['records.pb-c.c', 'records.pb-c.h'],
  command: generate_protobuf,
)
store_needs = [proto, libraries['lmdb'], libraries['jansson'], cc.find_library('m')]
store = declare_dependency(
  link_with: static_library(
    'store',
    [
      'appender.c', 'backlog.c', 'blend.c', 'builder.c', 'card.c', 'claims.c', 'compact.c',
      'cursors.c', 'dataset.c', 'disk.c', 'draft.c', 'files.c', 'fingerprint.c', 'guard.c',
      'home.c', 'index.c', 'layout.c', 'leases.c', 'ledger.c', 'marks.c', 'metas.c',
      'mock.c', 'packer.c', 'policy.c', 'pulse.c', 'reader.c', 'repair.c',
      'retention.c', 'samples.c', 'schema.c', 'segments.c', 'spent.c', 'snapshot.c', 'stored.c', 'dataset_open.c', 'store.c',
      'table.c', 'threads.c', 'task.c', 'totals.c', 'tree.c', 'versions.c', 'view_files.c', 'views.c', 'writer.c', records,
    ],
    implicit_include_directories: false,
    dependencies: store_needs,
  ),
  sources: records[1],
  dependencies: store_needs,
)
