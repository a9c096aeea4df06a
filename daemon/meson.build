# The plan links nothing, which keeps it free of I/O.
plan = declare_dependency(
  link_with: static_library(
    'plan',
    [
      'plan/ahead.c', 'plan/balance.c', 'plan/buckets.c', 'plan/order.c', 'plan/pack_size.c',
      'plan/packs.c', 'plan/permutation.c', 'plan/pool.c', 'plan/portions.c', 'plan/schedule.c',
    ],
    include_directories: root,
  ),
  include_directories: root,
)

subdir('store')

stream = declare_dependency(
  link_with: static_library(
    'stream',
    [
      'stream/activity.c', 'stream/budget.c', 'stream/reservation.c', 'stream/arena.c', 'stream/crates.c',
      'stream/depot.c', 'stream/eligible.c', 'stream/follow_open.c', 'stream/follow_windows.c',
      'stream/form.c', 'stream/gather.c', 'stream/gather_avx2.c', 'stream/lineup.c',
      'stream/loading.c', 'stream/mixing.c', 'stream/moments.c', 'stream/patch.c', 'stream/pump.c',
      'stream/reading.c', 'stream/repeats.c', 'stream/request.c', 'stream/rows_ahead.c',
      'stream/rows_fill.c', 'stream/rows_open.c', 'stream/samples_ahead.c',
      'stream/samples_buckets.c', 'stream/samples_fill.c', 'stream/samples_labels.c',
      'stream/samples_open.c', 'stream/samples_packs.c', 'stream/samples_slot.c', 'stream/shared.c',
      'stream/shuffle.c', 'stream/sorter.c', 'stream/source.c', 'stream/stocks.c',
      'stream/stretch.c', 'stream/subset.c', 'stream/sums.c', 'stream/supply.c',
      'stream/transpose.c',
    ],
    dependencies: [plan, store],
  ),
  dependencies: [plan, store],
)

server_needs = [stream, libraries['libuv'], libraries['inih'], libraries['libsystemd']]
server = declare_dependency(
  link_with: static_library(
    'server',
    [
      'server/access.c', 'server/accounts.c', 'server/admission.c', 'server/cgroup.c',
      'server/config.c', 'server/connection.c', 'server/dispatch.c', 'server/flags.c', 'server/handle_inspect.c',
      'server/handle_manage.c', 'server/handle_read.c', 'server/handle_rewrite.c',
      'server/handle_stream.c', 'server/handle_survey.c', 'server/handle_write.c', 'server/jobs.c',
      'server/listener.c', 'server/log.c', 'server/report_dataset.c', 'server/report_plan.c',
      'server/report_status.c', 'server/report_verify.c', 'server/server.c', 'server/session.c',
      'server/subject.c', 'server/supervisor.c', 'server/view.c',
    ],
    dependencies: server_needs,
  ),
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
