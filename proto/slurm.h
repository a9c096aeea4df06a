/* What Slurm has given this job on this node. A cluster need not enforce that with cgroups. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* Both are UINT64_MAX outside a job. */
uint64_t slurm_memory(void);
uint64_t slurm_cpu_count(void);

/* Adds the CPUs to which srun has bound any of the step's tasks on this node. */
void slurm_add_bound_cpus(cpu_set_t *cpus, size_t size);
