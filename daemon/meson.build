# The plan links nothing, which keeps it free of I/O.
plan = declare_dependency(
  link_with: static_library(
    'plan',
    run_command('sh', '-c', 'ls plan/*.c', check: true).stdout().split(),
    include_directories: root,
  ),
  include_directories: root,
)

subdir('store')

stream = declare_dependency(
  link_with: static_library(
    'stream',
    run_command('sh', '-c', 'ls stream/*.c', check: true).stdout().split(),
    dependencies: [plan, store],
  ),
  dependencies: [plan, store],
)

server_needs = [stream, libraries['libuv'], libraries['inih'], libraries['libsystemd']]
server = declare_dependency(
  link_with: static_library(
    'server',
    run_command('sh', '-c', 'ls server/*.c | grep -v /main.c', check: true).stdout().split(),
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
