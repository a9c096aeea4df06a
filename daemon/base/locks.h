/* The order of the daemon's locks. A thread that holds one may take only those further down.
 * ThreadSanitizer reports any two that the tests take in both orders.
 *
 *   Lock                     In                          Held while waiting for the disk
 *   service.lock             session/session.h           No
 *   store.lock               catalog/store.c             To rename a dataset's folder
 *   dataset.write_lock       dataset/dataset.h           Yes, for an index write
 *   retention.lock           dataset/dataset.h           Yes, while it drops a segment
 *   index.map_lock           index/index.c               Yes, shared by transactions
 *   index.write_lock         index/index.c               Yes
 *   lookahead.lock           stream/samples/samples.h    No
 *   block_cache.pool.lock    cache/cache_state.h         No
 *   scheduler.pool.lock      stream/scheduler.c          No
 *
 * Every other lock guards one small structure, and no lock of this list is taken under it.
 *
 * Work that grows with the data holds none of them but an index transaction: it is a task (task.h),
 * and only those who need its result wait for it. */
#pragma once
