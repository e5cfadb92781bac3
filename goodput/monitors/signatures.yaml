# What messages say about the cause of a failure. docs/diagnose.md describes the keys.
#
# Order matters twice. A line means what the first signature that matches it says, so exceptions come before
# their rule and inner errors before their wrappers. Among lines of one role, the earlier signature wins.

# Lines that look like a cause and are not.
- {cause: xid_harmless, role: ignore, xid: [38, 43, 45, 63, 92, 93, 121, 137, 157, 160]}  # our kills cause 45
- {cause: xid_harmless, role: ignore, xid: [144, 145, 146, 147, 148, 149, 150], regex: '\bnon-?fatal\b'}
- {cause: xid_harmless, role: ignore, xid: 154, regex: 'to 0x0 \(None\)'}
- cause: link_flush  # follows the first error on a link
  role: ignore
  text: Got completion from peer
  regex: 'with (error 5,|status=5\b|status=\w+\(5\))'
- {cause: link_warning, role: ignore, text: non-fatal async event}
- {cause: gpu_recovered, role: ignore, text: "timeout, but soft recovered"}
- cause: corrupt_size  # a size read from a collective that was aborted
  role: symptom
  text: Tried to allocate more than 1EB

# Hardware.
- cause: gpu_lost
  kind: gpu_fault
  remedy: replace_node
  text: [fallen off the bus, Unable to determine the device handle for GPU]
- {cause: gpu_lost, kind: gpu_fault, remedy: replace_node, xid: 79}
- {cause: gpu_ecc, kind: gpu_fault, remedy: replace_node, xid: [48, 64, 95, 140, 171, 172]}
- cause: gpu_ecc
  kind: gpu_fault
  remedy: replace_node
  text: [uncorrectable ECC error encountered, cudaErrorECCUncorrectable]
- cause: nvlink  # only the earlier line says whether it was fatal. Sound nodes log these when a peer goes
  role: ambiguous
  kind: gpu_fault
  text: caused by previous Xid
  xid: [144, 145, 146, 147, 148, 149, 150]
- {cause: nvlink, kind: gpu_fault, remedy: replace_node, xid: [74, 144, 145, 146, 147, 148, 149, 150]}
- {cause: nvlink, kind: gpu_fault, remedy: replace_node, text: uncorrectable NVLink error detected}
- {cause: gpu_firmware, kind: gpu_fault, remedy: replace_node, xid: [119, 120]}
- cause: gpu_needs_reset
  kind: gpu_fault
  remedy: replace_node
  xid: [46, 62, 109, 110, 136, 143, 154, 155, 156, 158]
- {cause: gpu_ecc_contained, kind: gpu_fault, remedy: retry, xid: 94}
- cause: gpu_not_ready  # torch's warning is no gpu_fault, since a script may go on without CUDA
  remedy: replace_node
  text: system not yet initialized
  regex: 'Warning: CUDA initialization'
- cause: gpu_not_ready  # CUDA's error 802: the node's fabric manager is not running
  kind: gpu_fault
  remedy: replace_node
  text: [system not yet initialized, cudaErrorSystemNotReady, CUDA_ERROR_SYSTEM_NOT_READY]
  regex: 'cuda|\b802\b'
- cause: gpu_ecc
  kind: gpu_fault
  remedy: replace_node
  text: [uncorrectable hardware error, hipErrorECCNotCorrectable]
  regex: 'amdgpu.* [1-9]\d* (new )?uncorrectable|hipError'
- {cause: gpu_lost, kind: gpu_fault, remedy: replace_node, text: [ASIC reset failed, device lost from bus], regex: amdgpu}
- {cause: gpu_hang, kind: gpu_fault, remedy: retry, text: HW Exception by GPU}
- {cause: gpu_hang, kind: gpu_fault, remedy: retry, text: amdgpu, regex: 'ring \S+ timeout|GPU reset begin'}
- {cause: node_failure, kind: node_lost, remedy: replace_node, text: [Node failure on, DUE TO NODE FAILURE]}
- {cause: unkillable_process, kind: hang, remedy: replace_node, text: JOB NOT ENDING WITH SIGNALS}

# The script and its settings.
- cause: collective_mismatch
  kind: desync
  remedy: stop
  text:
    - Detected mismatch between collectives on ranks
    - op.preamble.length <= op.nbytes
    - Received data size doesn't match expected size
- {cause: device_assert, remedy: stop, text: [device-side assert triggered, "srcIndex < srcSelectDimSize` failed"]}
- cause: cuda_oom
  remedy: retry_once
  text: [CUDA out of memory. Tried to allocate, "CUDA error: out of memory", CUBLAS_STATUS_ALLOC_FAILED]
- cause: cuda_oom
  remedy: retry_once
  text:
    - HIP out of memory. Tried to allocate
    - "HIP error: out of memory"
    - "OutOfMemoryError: CUDA out of memory"
    - "OutOfMemoryError: HIP out of memory"
    - "Triton Error [CUDA]: out of memory"
    - HIPBLAS_STATUS_ALLOC_FAILED
- {cause: cuda_oom, remedy: retry_once, text: "'out of memory'", regex: '(Cuda|HIP) failure'}
- {cause: xla_oom, remedy: retry_once, text: [Ran out of memory in memory space, "RESOURCE_EXHAUSTED: Out of memory"]}
- {cause: illegal_memory_access, remedy: retry_once, text: an illegal memory access was encountered}
- {cause: illegal_memory_access, remedy: retry_once, xid: [13, 31]}
- cause: illegal_memory_access
  remedy: retry_once
  text: [Memory access fault by GPU, HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION, HSA_STATUS_ERROR_MEMORY_FAULT]
- {cause: cuda_error, remedy: stop, text: ["CUDA error: invalid device ordinal", "HIP error: invalid device ordinal"]}
- cause: non_finite  # Megatron's checks, and DeepSpeed's
  remedy: retry_once
  text: [found NaN in local, found Inf in local, Current loss scale already at minimum]
- {cause: duplicate_gpu, remedy: stop, text: [Multiple Ranks are using the same GPU, Duplicate GPU detected]}
- {cause: nccl_misuse, remedy: stop, text: ["ncclInvalidUsage:", "ncclInvalidArgument:"]}

# Host memory and storage.
- cause: host_oom
  remedy: retry_once
  text:
    - "DefaultCPUAllocator: can't allocate memory"
    - "out of memory: Killed process"
    - "oom-kill:constraint="
    - oom_kill event
    - oom-kill event
    - "is killed by signal: Killed"
- {cause: host_oom, remedy: retry_once, text: ": Out Of Memory", regex: '\btasks? [\d,-]+: Out Of Memory'}
- {cause: shm_too_small, remedy: stop, text: Error while creating shared memory segment}
- {cause: shm_too_small, remedy: stop, text: failed to extend /dev/shm}
- cause: shm_full
  remedy: retry_once
  text:
    - "is killed by signal: Bus error"
    - Unexpected bus error encountered in worker
    - unable to allocate shared memory(shm)
    - unable to write to file <
- cause: disk_full
  remedy: stop
  text: [No space left on device, Disk quota exceeded, PytorchStreamWriter failed]
- {cause: disk_full, remedy: stop, text: "] . unexpected pos ", regex: 'unexpected pos \d+ vs \d+'}
- {cause: stale_file_handle, remedy: retry, text: Stale file handle}
- {cause: torn_checkpoint, remedy: retry_once, text: [failed finding central directory, metadata is None]}
- {cause: dataloader_timeout, kind: hang, remedy: retry, text: DataLoader timed out after}
- cause: dataloader_died
  remedy: retry_once
  text: DataLoader worker (pid
  regex: 'exited unexpectedly|is killed by signal: (?!Terminated)'

# The network.
- cause: link_misconfigured
  remedy: stop
  text: Got completion from peer
  regex: 'with (error 4,|status=4\b|status=\w+\(4\))'
- {cause: link_error, remedy: retry, text: [Got CQE with error, async fatal event, Got completion with error]}
- cause: link_error  # the adapter's other events, such as a new GID, are routine
  remedy: retry
  text: Got async
  regex: 'event ?: .*(catastrophic|fatal|port error|work queue error)'
- cause: port_in_use
  remedy: retry
  text: [server socket has failed to listen on any local network address, "RuntimeError: Address already in use"]

# The scheduler. After the faults, since a job that one of them hangs goes on to reach its time limit.
- {cause: preempted, kind: preemption, remedy: requeue, text: DUE TO PREEMPTION}
- {cause: time_limit, kind: preemption, remedy: requeue, text: DUE TO TIME LIMIT}
- {cause: requeued, kind: preemption, remedy: requeue, text: DUE TO JOB REQUEUE}

# Errors of the device that name no cause.
- {cause: cuda_error, kind: gpu_fault, remedy: retry, xid: [8, 32, 68, 69]}
- {cause: cuda_error, kind: gpu_fault, remedy: retry, text: ["CUDA error: unknown error", unspecified launch failure]}
- {cause: cuda_error, remedy: retry, text: ["ncclUnhandledCudaError:", unhandled cuda error]}
- {cause: cuda_error, remedy: retry, text: ["Cuda failure ", HIP failure], regex: "(Cuda|HIP) failure:? (\\d+ )?'"}
- {cause: cuda_error, remedy: retry, text: "aborting with error", regex: HSA_STATUS_ERROR}

# Either a cause or another rank's failure.
- {cause: unknown_xid, role: ambiguous, kind: gpu_fault, text: "NVRM: Xid ("}
- {cause: peer_gpu_access, role: ambiguous, text: Invalid access of peer GPU memory over nvlink}
- {cause: link_error, role: ambiguous, text: Got completion from peer, regex: 'with (error |status=)'}
- {cause: link_error, role: ambiguous, text: NET/OFI Request, regex: completed with error}
- {cause: link_error, role: ambiguous, text: [Unresponsive receiver, Transport retry count exceeded]}
- cause: network_setup  # of InfiniBand or EFA. NCCL may go on with another transport
  role: ambiguous
  text: [Call to ibv_, NET/OFI]
  regex: "NCCL WARN (Call to ibv_\\w+ failed|NET/OFI (?!.*initialization failed).*(Couldn't|Unable to|failed))"
- {cause: ucx_error, role: ambiguous, text: [UCX  ERROR, UCX ERROR]}
- cause: mpi_error
  role: ambiguous
  text: ["*** An error occurred in MPI_", Fatal error in MPI_, Fatal error in PMPI_, Fatal error in internal_]
- {cause: daemon_lost, role: ambiguous, kind: node_lost, text: Remote daemon, regex: 'daemon *: \[\S+ on node '}
- cause: watchdog_stuck
  role: ambiguous
  kind: hang
  text: [watchdog got stuck for, Heartbeat monitor timed out]
- cause: connect_failed
  role: ambiguous
  text:
    - "socketStartConnect: Connect to"
    - "socketPollConnect: connect to"
    - exceeded error retry count
    - Gloo connectFullMesh failed with
- {cause: nccl_system_error, role: ambiguous, text: ["ncclSystemError:", unhandled system error]}
- cause: cancelled  # by scancel, or the first notice of a preemption
  role: ambiguous
  kind: preemption
  remedy: requeue
  text: " CANCELLED AT "
  regex: 'JOB \S+ ON \S+ CANCELLED AT \S+ \*\*\*|DUE to SIGNAL'

# What the other ranks print when one fails.
- cause: collective_timeout
  role: symptom
  kind: hang
  text:
    - Watchdog caught collective operation timeout
    - "Timeout at NCCL work:"
    - timeout - collective operation timed out
    - timeout watchdog detected operation timeout
    - detected by watchdog at work
    - dump signal due to a collective timeout
    - Observed flight recorder dump signal
    - Application timeout caused pair closure
    - failed to pass monitoredBarrier
- {cause: collective_timeout, role: symptom, kind: hang, text: operation to complete, regex: 'Timed out waiting \d+ms'}
- cause: peer_closed
  role: symptom
  text:
    - Connection closed by peer
    - Connection closed by remote peer
    - "ncclRemoteError:"
    - remote process exited or there was a network error
- cause: peer_closed  # from a data client, the same words are a cause
  role: symptom
  text: [Connection reset by peer, Broken pipe, Socket closed, Socket unexpectedly closed]
  regex: 'gloo|Read error \[|NCCL WARN'
- cause: store_timeout
  role: symptom
  kind: hang
  text:
    - client socket has timed out after
    - wait timeout after
    - seconds waiting for clients
    - RendezvousTimeoutError
    - "DistStoreError: Socket Timeout"
    - "got error: Socket Timeout"
- cause: store_lost
  role: symptom
  text:
    - recvValue failed on
    - recvValueWithTimeout failed on
    - recvVector failed on
    - sendBytes failed on
    - Failed to recv, got 0 bytes
    - '"should dump" flag on TCPStore'
    - "DistNetworkError:"
    - RendezvousConnectionError
    - RendezvousClosedError
    - retrieving ncclUniqueId from
- cause: nccl_internal_error
  role: symptom
  text: ["ncclInternalError:", internal error - please report this issue]
- {cause: peer_closed, role: symptom, text: Horovod has been shut down}

# Any other error of CUDA or HIP. It is here so that it comes after the particular ones, and before its wrappers.
- {cause: cuda_error, remedy: retry_once, text: ["CUDA error: ", "HIP error: "]}

# Wrappers, which say only that something failed.
- cause: nccl_aborted
  role: symptom
  text:
    - Some NCCL operations have failed or timed out
    - we are taking the entire process down
    - watchdog thread terminated with exception
    - NCCL communicator was aborted
    - timeout watchdog detected operation error
    - nccl hit async error
- {cause: collective_failed, role: symptom, text: ["DistBackendError:", "DistStoreError:"]}
- {cause: terminated, role: symptom, text: [death signal, "SignalException: Process"]}
- {cause: worker_failed, role: symptom, text: ["ChildFailedError:", DUE TO TASK FAILURE, Job step aborted]}
- cause: worker_failed
  role: symptom
  text: [See root cause above, See stack trace for root cause, See stack trace (above) for the root cause]
- cause: step_cancelled  # by scancel, or by srun itself when a task fails or aborts
  role: symptom
  text: " CANCELLED AT "
