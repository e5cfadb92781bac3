site_name: goodput
theme: {name: readthedocs, highlightjs: false}
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions:
  - toc:
      # The same anchors as GitHub makes, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
nav:
  - Start:
      - Getting started: index.md
      - What is guaranteed: guarantees.md
      - Choosing a launcher: choosing.md
  - Guides:
      - Adopt it in your framework: adopting.md
      - Pretrain with Megatron-LM, torchtitan or OLMo-core: pretraining.md
      - A job failed in the night: on-call.md
      - Change a running job: steering.md
      - Roll back after a loss spike: rollback.md
      - Resume, or start again: relaunching.md
      - Restart in place: in-place.md
      - Standbys: standbys.md
      - Run on many nodes: failures.md
      - Racks and links: topology.md
      - Run on Slurm: slurm.md
      - Run on Kubernetes: kubernetes.md
      - Keep a run in a bucket: object-storage.md
      - Run verl, or any job on Ray: ray.md
      - Run an RL job: rl.md
      - Monitor a job: monitoring.md
      - Keep one curve in your logger: loggers.md
      - Rehearse failures: drill.md
      - Find where the time goes: traces.md
      - Plan a large run: fleet.md
  - Reference:
      - Commands and flags: reference.md
      - The Python API: scripts.md
      - Exact resumes: exactness.md
      - Checkpoints: checkpoints.md
      - The report and the ledger: goodput.md
      - Hangs and stragglers: hangs.md
      - Failure causes: diagnose.md
      - GPU health: gpus.md
      - MFU: mfu.md
      - Benchmarks: benchmarks.md
  - Internals:
      - Architecture: architecture.md
