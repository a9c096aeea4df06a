# The toolkit's libcuda.so is a stub to link against, in a folder of its own.
toolkit_folders = ['/usr/local/cuda/lib64/stubs', '/usr/local/cuda/lib64']
toolkit = [
  cc.find_library('cuda', dirs: toolkit_folders, required: false, disabler: true),
  cc.find_library('nccl', dirs: toolkit_folders, required: false, disabler: true),
]
executable('link_toolkit', 'link_toolkit.c', dependencies: [toolkit, cuda, proto], include_directories: public)

subdir('double')
on_double = {'LATENTD_PROGRAM': daemon.full_path(), 'LD_LIBRARY_PATH': double_folder}
suite_objects = static_library(
  'cuda_suite',
  ['test_cuda.c', '../support/c/daemon.c', '../support/c/scratch.c'],
  include_directories: public,
  dependencies: [cmocka, client_needs],
)
suite = declare_dependency(
  link_whole: suite_objects,
  link_with: client_objects,
  include_directories: public,
  dependencies: [cmocka, client_needs],
)
test_cuda = executable('test_cuda', dependencies: suite)
test('cuda on the double', test_cuda, env: on_double, depends: [daemon, doubles], timeout: 300)
# A real driver does not start under the sanitizers.
if get_option('b_sanitize') in ['none', '']
  test('cuda on a GPU', test_cuda, env: {'LATENTD_PROGRAM': daemon.full_path()}, depends: daemon, timeout: 300)
endif

# Each of these is the client with one line broken, which the double must notice.
faults = {
  'early_reuse': ['s/if (!copied)/if (false)/', 'a slot was reused'],
  'missing_wait': ['/StreamWaitEvent, consumer/s/.*/(void)err;/', 'saw other bytes'],
  'leak': ['s/cu.MemHostUnregister(/(void)(/', 'double: a leak'],
}
foreach name, fault : faults
  source = custom_target(
    input: '../../client/lib/gpu/uploads.c',
    output: 'uploads_' + name + '.c',
    command: ['sed', fault[0], '@INPUT@'],
    capture: true,
  )
  test(
    'the double catches ' + name,
    find_program('expect_caught.sh'),
    args: [executable('test_' + name, source, dependencies: suite), fault[1]],
    env: on_double,
    depends: [daemon, doubles],
    timeout: 300,
  )
endforeach
