generate_protobuf = [protoc, '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@INPUT@']
wire = custom_target(input: 'wire.proto', output: ['wire.pb-c.c', 'wire.pb-c.h'], command: generate_protobuf)

proto_needs = [libraries['libprotobuf-c'], libraries['libxxhash'], libraries['threads']]
proto = declare_dependency(
  link_with: static_library(
    'proto',
    [
      'address.c', 'buffer.c', 'cgroup.c', 'convert.c', 'dtype.c', 'encoding.c', 'error.c',
      'file_system.c', 'frame.c', 'hash.c', 'key.c', 'slurm.c', 'text.c', wire,
    ],
    include_directories: root,
    implicit_include_directories: false,
    dependencies: proto_needs,
    gnu_symbol_visibility: 'hidden',
  ),
  sources: wire[1],
  include_directories: root,
  dependencies: proto_needs,
)
