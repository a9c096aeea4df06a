public = include_directories('include')
client_needs = [proto, libraries['jansson'], cuda]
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
    'lib/client.c', 'lib/dataset.c', 'lib/draft.c', 'lib/fill.c', 'lib/finite.c', 'lib/flops.c',
    'lib/inspect.c', 'lib/keyset.c', 'lib/link.c', 'lib/mixture.c', 'lib/mock.c', 'lib/options.c',
    'lib/parcel.c', 'lib/process.c', 'lib/public.c', 'lib/rewrite.c', 'lib/ring.c', 'lib/sample.c',
    'lib/selection.c',
    'lib/share.c', 'lib/slot.c', 'lib/spawn.c', 'lib/state.c', 'lib/statistics.c', 'lib/stream.c',
    'lib/writer.c', gpu_sources,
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
    'cli/bench.c', 'cli/grid.c', 'cli/invocation.c', 'cli/main.c', 'cli/manage.c', 'cli/metrics.c',
    'cli/preview.c', 'cli/render.c', 'cli/render_loader.c', 'cli/rewrite.c', 'cli/synthetic.c',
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
