/* Sends a batch's fields from the reading replica to the others, on the caller's communicator.
 *
 * The receivers have the shapes from their own daemons, so nobody waits for the device to learn
 * them. A tag with the sender's position travels along, and is compared once it has arrived. Calls
 * need the context. After a failure, every call reports it again.
 *
 * This serves C programs, which own an NCCL communicator. Python's replicas have a broadcast of
 * their own: PyTorch hands out a process group and no public communicator, and that group may be
 * Gloo's, or span several mesh axes. */
#pragma once

#include "client/lib/gpu/driver.h"
#include "latentd.h"

struct broadcast;

/* Close it even on failure. */
int broadcast_open(const latentd_cuda_options *options, bool sends, struct broadcast **out,
                   struct error *err);
void broadcast_close(struct broadcast *broadcast);

/* Wait first, until fewer than BROADCASTS_IN_FLIGHT are pending. */
int broadcast_batch(struct broadcast *broadcast, const latentd_batch *batch, CUstream stream,
                    struct error *err);
/* Checks the broadcasts that are over, and waits until at most `most` are not. */
int broadcast_wait(struct broadcast *broadcast, unsigned most, const struct interrupt *interrupt,
                   struct error *err);
bool broadcast_has_failed(const struct broadcast *broadcast);

#define BROADCASTS_IN_FLIGHT 64
