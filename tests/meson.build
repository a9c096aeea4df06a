executable('copy_limit', 'bench/copy_limit.c', dependencies: proto)
executable('disk_limit', 'bench/disk_limit.c', dependencies: [proto])
executable('pack_speed', 'bench/pack_speed.c', dependencies: plan)
executable('plan_scale', 'bench/plan_scale.c', 'support/c/order_rows.c', dependencies: [plan, proto])
executable('rows_example', '../examples/rows.c', link_with: liblatentd, include_directories: public)

cmocka = dependency('cmocka', required: get_option('tests'))
if cmocka.found()
  suites = {
    'unit/test_order': {'sources': ['support/c/order_rows.c'], 'needs': [plan, proto, cc.find_library('m')]},
    'unit/test_schedule': {'sources': [], 'needs': [plan, proto]},
    'unit/test_gather': {'sources': [], 'needs': [server]},
    'unit/test_decode': {'sources': [], 'needs': [server]},
    'unit/test_text': {'sources': [], 'needs': [proto]},
    'unit/test_limits': {'sources': ['support/c/scratch.c'], 'needs': [proto]},
    'unit/test_store': {'sources': ['support/c/scratch.c'], 'needs': [server]},
    'unit/test_index': {'sources': ['support/c/scratch.c'], 'needs': [server]},
    'c_api/test_client': {'sources': ['support/c/daemon.c', 'support/c/scratch.c'], 'needs': [client]},
    'c_api/test_samples': {'sources': ['support/c/daemon.c', 'support/c/scratch.c'], 'needs': [client]},
    'c_api/test_joins': {'sources': ['support/c/daemon.c', 'support/c/scratch.c'], 'needs': [client]},
    'c_api/test_windows': {
      'sources': ['support/c/daemon.c', 'support/c/scratch.c'],
      'needs': [client, server],
    },
  }
  foreach path, suite : suites
    name = path.split('/test_')[1]
    program = executable('test_' + name, path + '.c', suite['sources'], dependencies: [cmocka, suite['needs']])
    environment = {'LATENTD_PROGRAM': daemon.full_path()}
    test(name, program, suite: path.split('/')[0], env: environment, depends: daemon, timeout: 300)
    if name in ['client', 'samples', 'joins']
      environment += {'LATENTD_TEST_FLAGS': '--page-cache=0'}
      test(name + ' from disk', program, env: environment, depends: daemon, timeout: 300)
    endif
  endforeach

  # Client and server in one process. Their internal names meet, so the client is the shared one.
  # They say little without a sanitizer, and so are built only on request there.
  with_address = get_option('b_sanitize').contains('address')
  with_thread = get_option('b_sanitize').contains('thread')
  with_libfuzzer = '-fsanitize=fuzzer-no-link' in get_option('c_args')
  stage_objects = static_library(
    'stage',
    ['support/c/acts.c', 'support/c/location.c', 'support/c/scratch.c', 'support/c/stage.c'],
    include_directories: public,
    dependencies: [cmocka, server],
    build_by_default: false,
  )
  stage = declare_dependency(
    link_with: [stage_objects, liblatentd],
    include_directories: public,
    dependencies: [cmocka, server, cc.find_library('dl', required: false)],
  )
  driver = static_library(
    'driver',
    ['fuzz/driver.c', 'fuzz/mutate.c'],
    c_args: with_libfuzzer ? ['-DWITH_LIBFUZZER'] : [],
    dependencies: stage,
    build_by_default: false,
  )
  foreach name : ['config', 'ring', 'records', 'requests']
    replayed = with_address or (with_thread and name in ['ring', 'requests'])
    program = executable(
      'fuzz_' + name,
      'fuzz/fuzz_' + name + '.c',
      link_whole: driver,
      link_args: with_libfuzzer ? ['-fsanitize=fuzzer'] : [],
      dependencies: stage,
      build_by_default: replayed,
    )
    if replayed and not with_libfuzzer
      test('seeds of ' + name, program, timeout: 300)
    endif
  endforeach
  program = executable('test_faults', 'faults/test_faults.c', 'faults/faults.c', dependencies: stage, build_by_default: with_address)
  if with_address
    # The longest starts first.
    test('faults', program, timeout: 600, priority: 1)
  endif

  if has_cuda
    subdir('gpu')
  endif
endif
