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
  [run_command('sh', '-c', 'ls lib/*.c', check: true).stdout().split(), gpu_sources],
  include_directories: public,
  dependencies: client_needs,
  c_args: cc.get_supported_arguments('-fno-semantic-interposition'),
)
client = declare_dependency(link_whole: client_objects, include_directories: public, dependencies: client_needs)

# The client is linked in, so the program runs from wherever it is installed.
latentctl = executable(
  'latentctl',
  run_command('sh', '-c', 'ls cli/*.c', check: true).stdout().split(),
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
