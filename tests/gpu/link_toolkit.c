/* Links every function that the client loads by name against the toolkit's own libraries, so that a
 * wrong name or type fails the build. It is never run. */
#include "client/lib/gpu/driver.h"

#define LINKED_CU(name, version) .name = cu##name,
#define LINKED_NCCL(name) .name = nccl##name,

struct driver cu = {DRIVER_FUNCTIONS(LINKED_CU)};
struct nccl nccl = {NCCL_FUNCTIONS(LINKED_NCCL)};

int main(void) {
    return cu.Init(0) != CUDA_SUCCESS || nccl.GetVersion(&(int){0}) != ncclSuccess;
}
