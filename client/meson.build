public = include_directories('include')
client_needs = [proto, cc.find_library('m'), libraries['jansson'], cuda]
gpu_sources = ['lib/gpu/absent.c']
if has_cuda
  gpu_sources = [
    'lib/gpu/broadcast.c', 'lib/gpu/buffers.c', 'lib/gpu/driver.c', 'lib/gpu/gpu.c',
    'lib/gpu/uploads.c',
  ]
endif
client_objects = static_library(
  'client',
  [
    'lib/core/client.c', 'lib/core/connection.c', 'lib/core/process.c', 'lib/core/public.c',
    'lib/dataset/dataset.c', 'lib/dataset/keyset.c', 'lib/dataset/manage.c',
    'lib/dataset/mixture.c', 'lib/dataset/mock.c', 'lib/dataset/request_builder.c',
    'lib/dataset/rewrite.c', 'lib/dataset/sample.c', 'lib/dataset/statistics.c',
    'lib/dataset/encoded.c', 'lib/dataset/remote.c', 'lib/dataset/wan.c', 'lib/dataset/join.c',
    'lib/dataset/omissions.c',
    'lib/write/calibrate.c', 'lib/write/encoder.c', 'lib/write/encoding_choice.c',
    'lib/write/fill.c', 'lib/write/put_request.c', 'lib/write/quantize.c', 'lib/write/writer.c',
    'lib/stream/options.c', 'lib/stream/ring.c', 'lib/stream/slot.c', 'lib/stream/state.c',
    'lib/stream/stream.c', 'lib/stream/bucket_sizes.c',
    gpu_sources,
  ],
  include_directories: public,
  dependencies: client_needs,
  c_args: cc.get_supported_arguments('-fno-semantic-interposition'),
)
client = declare_dependency(link_whole: client_objects, include_directories: public, dependencies: client_needs)

# The client is linked in, so the program runs from wherever it is installed.
latentctl = executable(
  'latentctl',
  [
    'cli/bench.c', 'cli/command_line.c', 'cli/doctor.c', 'cli/inspect.c', 'cli/keys.c',
    'cli/main.c', 'cli/manage.c', 'cli/metrics.c', 'cli/plan.c', 'cli/report.c', 'cli/synthetic.c',
    'cli/transfer.c',
  ],
  dependencies: client,
  install: true,
  install_dir: program_folder,
)

if for_wheel
  subdir('python')
else
  liblatentd = shared_library(
    'latentd',
    dependencies: client,
    link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'lib/latentd.map', '-Wl,-z,nodelete'],
    link_depends: 'lib/latentd.map',
    version: '1.0.0',
    soversion: 1,
    install: true,
  )
  install_headers('include/latentd.h')
  import('pkgconfig').generate(
    name: 'latentd',
    description: 'Client of the latentd activation and latent cache',
    libraries: ['-L${libdir}', '-llatentd'],
  )
endif
