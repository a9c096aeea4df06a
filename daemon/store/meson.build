records = custom_target(
  input: 'records.proto',
  output: ['records.pb-c.c', 'records.pb-c.h'],
  command: generate_protobuf,
)
store_needs = [proto, libraries['lmdb'], libraries['jansson']]
store = declare_dependency(
  link_with: static_library(
    'store',
    [
      'appender.c', 'backlog.c', 'builder.c', 'claims.c', 'compact.c', 'dataset.c', 'disk.c',
      'draft.c', 'files.c', 'fingerprint.c', 'guard.c', 'home.c', 'index.c', 'layout.c', 'leases.c',
      'manifest.c', 'metas.c', 'mock.c', 'mock_values.c', 'packer.c', 'reader.c', 'samples.c',
      'schema.c', 'segments.c', 'store.c', 'table.c', 'totals.c', 'versions.c', 'views.c',
      'writer.c', records,
    ],
    implicit_include_directories: false,
    dependencies: store_needs,
  ),
  sources: records[1],
  dependencies: store_needs,
)
