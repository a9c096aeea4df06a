project(
  'latentd',
  'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0',
  default_options: [
    'c_std=gnu11',
    'buildtype=release',
    'debug=true',
    'b_ndebug=false',
    'warning_level=2',
  ],
)

cc = meson.get_compiler('c')
for_wheel = get_option('python')

# Each library, with the Debian package that has it.
needed = {
  'libuv': 'libuv1-dev',
  'lmdb': 'liblmdb-dev',
  'libprotobuf-c': 'libprotobuf-c-dev',
  'libxxhash': 'libxxhash-dev',
  'jansson': 'libjansson-dev',
  'inih': 'libinih-dev',
  'libsystemd': 'libsystemd-dev',
  'liburing': 'liburing-dev',
  'numa': 'libnuma-dev',
}
versions = {'libuv': '>=1.44', 'libxxhash': '>=0.8', 'jansson': '>=2.13', 'liburing': '>=2.3'}
libraries = {'threads': dependency('threads')}
missing = []
foreach name, package : needed
  libraries += {name: dependency(name, version: versions.get(name, '>=0'), required: false)}
  missing += libraries[name].found() ? [] : [package]
endforeach
protoc = find_program('protoc-c', required: false)
missing += protoc.found() ? [] : ['protobuf-c-compiler']
missing += for_wheel and not cc.has_header('dlpack/dlpack.h') ? ['libdlpack-dev'] : []
if missing.length() > 0
  error('Some libraries are missing. On Debian: apt-get install pkg-config ' + ' '.join(missing))
endif

add_project_arguments(
  '-D_GNU_SOURCE',
  '-ffp-contract=off', # Encoded bytes, and so digests, must not depend on the processor.
  '-DLATENTD_VERSION="@0@"'.format(meson.project_version()),
  '-DLATENTD_BINDIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla'),
  language: 'c',
)
if cc.has_function('XXH3_64bits_dispatch', prefix: '#include <xxh_x86dispatch.h>',
                   dependencies: libraries['libxxhash'])
  add_project_arguments('-DHAVE_XXH_DISPATCH', language: 'c')
endif
if cc.has_header_symbol('ini.h', 'ini_max_line', dependencies: libraries['inih'])
  add_project_arguments('-DHAVE_INI_MAX_LINE', language: 'c')
endif

# Only the headers are needed: the driver and NCCL are loaded when a stream first asks for them.
cuda_flags = []
foreach folder : get_option('toolkit_include') + ['/usr/local/cuda/include']
  cuda_flags += import('fs').is_dir(folder) ? ['-isystem', folder] : []
endforeach
has_cuda = get_option('cuda').require(
  cc.check_header('cudaTypedefs.h', args: cuda_flags) and cc.check_header('nccl.h', args: cuda_flags),
  error_message: 'cuda.h or nccl.h is missing; name their folders with -Dtoolkit_include',
).allowed()
cuda = declare_dependency(compile_args: cuda_flags, dependencies: cc.find_library('dl', required: false))
summary('CUDA and NCCL', has_cuda, bool_yn: true)

root = include_directories('.')

subdir('proto')
subdir('daemon')
subdir('client')
if not for_wheel
  subdir('deploy')
  subdir('tests')
endif
