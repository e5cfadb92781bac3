# The labels run and run_id come from the targets that goodput writes.
groups:
  - name: goodput-records
    rules:
      # From the provisional seconds, because the counters leave out time whose category is still open.
      - record: run:goodput_runtime:ratio_1h
        expr: |
          clamp(
            sum by (run, run_id) (delta(goodput_provisional_seconds{category="productive"}[1h]))
              / (sum by (run, run_id) (delta(goodput_provisional_seconds{category!="waiting"}[1h])) > 0),
            0, 1)
      - record: run:goodput_steps_done:rate5m
        expr: sum by (run, run_id) (rate(goodput_steps_done_total[5m]))
      - record: run:goodput_failures:increase30m
        expr: sum by (run, run_id) (increase(goodput_incidents_total{kind!~"straggler|preemption|drain|rollback|loss_spike|update"}[30m]))
      - record: run:goodput_snapshot_age:seconds
        expr: max by (run, run_id) (time() - goodput_snapshot_timestamp_seconds)
      - record: run:goodput_recovery_seconds:mean1d
        expr: |
          sum by (run, run_id) (increase(goodput_recovery_seconds_sum[1d]))
            / (sum by (run, run_id) (increase(goodput_recovery_seconds_count[1d])) > 0)

  - name: goodput-alerts
    rules:
      - alert: GoodputLow
        expr: run:goodput_runtime:ratio_1h < 0.8 and on (run, run_id) goodput_step > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: {{ $value | humanizePercentage }} of the last hour went into kept steps"
          description: "`goodput report` says where the rest went."

      - alert: GoodputStalled
        expr: goodput_stalled == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: idle for longer than usual"
          description: "`goodput status` names the rank. If this lasts, it is treated as a hang."

      # Counted from the launch if that came after the newest step, so that time in the queue is left out.
      - alert: GoodputNoProgress
        expr: |
          time() - (goodput_launch_timestamp_seconds > goodput_step_timestamp_seconds or goodput_step_timestamp_seconds)
            > 600
            unless time() - goodput_step_timestamp_seconds < 10 * goodput_step_seconds
            unless time() - goodput_launch_timestamp_seconds < 10 * goodput_step_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }}: no step for {{ $value | humanizeDuration }}"
          description: "`goodput status` says whether it is waiting for nodes."

      - alert: GoodputLeaderDown
        expr: up{instance="leader", run_id!=""} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }}: its leader does not answer, and no agent has taken over"
          description: "The job was killed, or Prometheus cannot reach it."

      - alert: GoodputNoSpare
        expr: goodput_nodes{state="spare"} == 0 and ignoring (state) goodput_spares_expected == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: no spare is left"
          description: "The next lost node will shrink or stop the job."

      - alert: GoodputCheckpointStale
        expr: goodput_checkpoint_lag_seconds > 3 * goodput_checkpoint_interval_seconds > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }}: {{ $value | humanizeDuration }} of work is in no checkpoint"
          description: "Storage is slow, full or failing."

      - alert: GoodputReplicationFailing
        expr: increase(goodput_replication_failures_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: snapshots are not reaching a peer"
          description: "A lost node would cost all steps since the last checkpoint. The leader's log says why."

      - alert: GoodputInexactResume
        expr: increase(goodput_inexact_resumes_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: a resume was not exact"
          description: "Something that is carried from step to step is not attached. `goodput report` says what differed."

      - alert: GoodputRestartLoop
        expr: run:goodput_failures:increase30m >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }}: 3 or more failures in 30 minutes"
          description: "`goodput report` gives their causes."

      - alert: GoodputGpuFault
        expr: goodput_gpu_fault == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: GPU {{ $labels.gpu }} of {{ $labels.node }} is faulty ({{ $labels.cause }})"
          description: "The node needs a reset or a repair."

      # The node's own series may have gone with it, and a fault may show only in a log.
      - alert: GoodputGpuIncident
        expr: time() - goodput_incident_timestamp_seconds{kind="gpu_fault"} < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: a GPU fault on {{ $labels.node }} ({{ $labels.cause }}) interrupted the job"
          description: "`goodput report` has the evidence."

      - alert: GoodputLossSpike
        expr: time() - goodput_incident_timestamp_seconds{kind="loss_spike"} < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: the loss has spiked"
          description: "`goodput report` has the step; `goodput rollback` goes back."

      - alert: GoodputStraggler
        expr: |
          goodput_straggler_ratio
            * on (run, run_id) group_left (node) (goodput_incident_timestamp_seconds{kind="straggler"} > bool 0)
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: {{ $value | humanizePercentage }} of each step waits for {{ $labels.node }}"
          description: "`goodput drain` moves its ranks to a spare."

      # Either large, or several times what it has been. The gap widens before the reward falls.
      - alert: GoodputLogprobGap
        expr: |
          goodput_rl_logprob_gap > 0.2
            or goodput_rl_logprob_gap > 3 * avg_over_time(goodput_rl_logprob_gap[1h] offset 30m) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: sampler and trainer disagree by {{ $value | printf \"%.2g\" }} nats a token"
          description: "Check precision, kernels and staleness."
