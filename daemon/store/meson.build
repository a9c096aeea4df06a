records = custom_target(
  input: 'records.proto',
  output: ['records.pb-c.c', 'records.pb-c.h'],
  command: generate_protobuf,
)
store_needs = [proto, libraries['lmdb'], libraries['jansson'], cc.find_library('m')]
store = declare_dependency(
  link_with: static_library(
    'store',
    [run_command('sh', '-c', 'ls *.c', check: true).stdout().split(), records],
    implicit_include_directories: false,
    dependencies: store_needs,
  ),
  sources: records[1],
  dependencies: store_needs,
)
