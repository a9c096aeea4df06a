records = custom_target(
  input: 'records.proto',
  output: ['records.pb-c.c', 'records.pb-c.h'],
  command: generate_protobuf,
)
