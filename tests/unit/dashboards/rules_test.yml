# For `promtool test rules`. In each test, the run `bad` must raise the alert and the others must not.
rule_files: [../../../goodput/dashboards/stack/prometheus/rules.yml]
evaluation_interval: 1m
group_eval_order: [goodput-records, goodput-alerts]
tests:
  - name: low goodput, which neither the queue nor a program without steps counts as
    interval: 1m
    input_series:
      - {series: 'goodput_provisional_seconds{run="bad", category="productive"}', values: 0+30x90}
      - {series: 'goodput_provisional_seconds{run="bad", category="data"}', values: 0+30x90}
      - {series: 'goodput_step{run="bad"}', values: 1+1x90}
      - {series: 'goodput_provisional_seconds{run="queued", category="productive"}', values: 0+30x90}
      - {series: 'goodput_provisional_seconds{run="queued", category="waiting"}', values: 0+30x90}
      - {series: 'goodput_step{run="queued"}', values: 1+1x90}
      - {series: 'goodput_provisional_seconds{run="stepless", category="productive"}', values: 0x90}
      - {series: 'goodput_provisional_seconds{run="stepless", category="other"}', values: 0+60x90}
      - {series: 'goodput_step{run="stepless"}', values: 0x90}
    alert_rule_test:
      - {eval_time: 30m, alertname: GoodputLow}
      - eval_time: 80m
        alertname: GoodputLow
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: "bad: 50% of the last hour went into kept steps"
              description: "`goodput report` says where the rest went."

  - name: no progress, unless steps are that long
    interval: 1m
    input_series:
      - {series: 'goodput_step_timestamp_seconds{run="bad"}', values: 0x30}
      - {series: 'goodput_step_seconds{run="bad"}', values: 2x30}
      - {series: 'goodput_step_timestamp_seconds{run="slow"}', values: 0x30}
      - {series: 'goodput_step_seconds{run="slow"}', values: 900x30}
      - {series: 'goodput_step_timestamp_seconds{run="good"}', values: 0+60x30}
    alert_rule_test:
      - {eval_time: 12m, alertname: GoodputNoProgress}
      - eval_time: 20m
        alertname: GoodputNoProgress
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: "bad: no step for 20m 0s"
              description: "`goodput status` says whether it is waiting for nodes."

  - name: no progress after a requeue is counted from the launch
    interval: 1m
    input_series:
      - {series: 'goodput_step_timestamp_seconds{run="bad"}', values: -36000x30}
      - {series: 'goodput_launch_timestamp_seconds{run="bad"}', values: 0x30}
      - {series: 'goodput_step_seconds{run="bad"}', values: 2x30}
      - {series: 'goodput_step_timestamp_seconds{run="slow"}', values: -36000x30}
      - {series: 'goodput_launch_timestamp_seconds{run="slow"}', values: 0x30}
      - {series: 'goodput_step_seconds{run="slow"}', values: 900x30}
      - {series: 'goodput_step_timestamp_seconds{run="good"}', values: -36000x11 720+60x18}
      - {series: 'goodput_launch_timestamp_seconds{run="good"}', values: 0x30}
      - {series: 'goodput_launch_timestamp_seconds{run="stepless"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 7m, alertname: GoodputNoProgress}
      - {eval_time: 14m, alertname: GoodputNoProgress}
      - eval_time: 20m
        alertname: GoodputNoProgress
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: "bad: no step for 20m 0s"
              description: "`goodput status` says whether it is waiting for nodes."

  - name: a stall that lasts, but not one that ends at once
    interval: 1m
    input_series:
      - {series: 'goodput_stalled{run="bad"}', values: 0 1 1 1 0}
      - {series: 'goodput_stalled{run="brief"}', values: 0 0 1 0 0}
    alert_rule_test:
      - eval_time: 2m
        alertname: GoodputStalled
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: "bad: idle for longer than usual"
              description: "`goodput status` names the rank. If this lasts, it is treated as a hang."
      - {eval_time: 4m, alertname: GoodputStalled}

  - name: a leader that is gone, but not one that was replaced
    interval: 1m
    input_series:
      - {series: 'up{run="bad", run_id="1", instance="leader"}', values: 1 0x10}
      - {series: 'up{run="good", run_id="2", instance="leader"}', values: 1 0 1x9}
      - {series: 'up{run="good", run_id="2", instance="node:n1"}', values: 1 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: GoodputLeaderDown
        exp_alerts:
          - exp_labels: {run: bad, run_id: "1", instance: leader, severity: critical}
            exp_annotations:
              summary: "bad: its leader does not answer, and no agent has taken over"
              description: "The job was killed, or Prometheus cannot reach it."

  - name: no spare left, of a run that had one
    interval: 1m
    input_series:
      - {series: 'goodput_nodes{run="bad", state="spare"}', values: 1 0x20}
      - {series: 'goodput_spares_expected{run="bad"}', values: 1x21}
      - {series: 'goodput_nodes{run="never", state="spare"}', values: 0x21}
      - {series: 'goodput_spares_expected{run="never"}', values: 0x21}
    alert_rule_test:
      - eval_time: 15m
        alertname: GoodputNoSpare
        exp_alerts:
          - exp_labels: {run: bad, state: spare, severity: warning}
            exp_annotations:
              summary: "bad: no spare is left"
              description: "The next lost node will shrink or stop the job."

  - name: a stale checkpoint, by the run's own cadence
    interval: 1m
    input_series:
      - {series: 'goodput_checkpoint_lag_seconds{run="bad"}', values: 0+60x50}
      - {series: 'goodput_checkpoint_interval_seconds{run="bad"}', values: 600x50}
      - {series: 'goodput_checkpoint_lag_seconds{run="hourly"}', values: 0+60x50}
      - {series: 'goodput_checkpoint_interval_seconds{run="hourly"}', values: 3600x50}
    alert_rule_test:
      - eval_time: 40m
        alertname: GoodputCheckpointStale
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: "bad: 40m 0s of work is in no checkpoint"
              description: "Storage is slow, full or failing."

  - name: copies to a peer that keep failing, and not those that failed once
    interval: 1m
    input_series:
      - {series: 'goodput_replication_failures_total{run="bad"}', values: 0+2x20}
      - {series: 'goodput_replication_failures_total{run="mended"}', values: 0 1 1x18}
    alert_rule_test:
      - eval_time: 15m
        alertname: GoodputReplicationFailing
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: "bad: snapshots are not reaching a peer"
              description: "A lost node would cost all steps since the last checkpoint. The leader's log says why."

  - name: a resume that was not exact, and not one of long ago
    interval: 1m
    input_series:
      - {series: 'goodput_inexact_resumes_total{run="bad"}', values: 0x40 1x10}
      - {series: 'goodput_inexact_resumes_total{run="earlier"}', values: 0 1x50}
    alert_rule_test:
      - eval_time: 45m
        alertname: GoodputInexactResume
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: "bad: a resume was not exact"
              description: "Something that is carried from step to step is not attached. `goodput report` says what differed."

  - name: a restart loop, which planned stops are not
    interval: 1m
    input_series:
      - {series: 'goodput_incidents_total{run="bad", kind="crash"}', values: 0x40 1 2x40}
      - {series: 'goodput_incidents_total{run="bad", kind="hang"}', values: 0x44 1x40}
      - {series: 'goodput_incidents_total{run="drained", kind="drain"}', values: 0+1x80}
      - {series: 'goodput_incidents_total{run="updated", kind="update"}', values: 0+1x80}
    alert_rule_test:
      - {eval_time: 44m, alertname: GoodputRestartLoop}
      - eval_time: 50m
        alertname: GoodputRestartLoop
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: "bad: 3 or more failures in 30 minutes"
              description: "`goodput report` gives their causes."
      - {eval_time: 80m, alertname: GoodputRestartLoop}

  - name: GPU faults, from NVML and from the ledger
    interval: 1m
    input_series:
      - {series: 'goodput_gpu_fault{run="bad", node="n2", gpu="0"}', values: 0x30}
      - {series: 'goodput_gpu_fault{run="bad", node="n2", gpu="3", cause="gpu_ecc"}', values: 1x30}
      - {series: 'goodput_incident_timestamp_seconds{run="bad", kind="gpu_fault", node="n2", cause="gpu_ecc"}', values: 60x30}
    alert_rule_test:
      - eval_time: 2m
        alertname: GoodputGpuFault
        exp_alerts:
          - exp_labels: {run: bad, node: n2, gpu: "3", cause: gpu_ecc, severity: warning}
            exp_annotations:
              summary: "bad: GPU 3 of n2 is faulty (gpu_ecc)"
              description: "The node needs a reset or a repair."
      - eval_time: 2m
        alertname: GoodputGpuIncident
        exp_alerts:
          - exp_labels: {run: bad, kind: gpu_fault, node: n2, cause: gpu_ecc, severity: warning}
            exp_annotations:
              summary: "bad: a GPU fault on n2 (gpu_ecc) interrupted the job"
              description: "`goodput report` has the evidence."
      - {eval_time: 20m, alertname: GoodputGpuIncident}

  - name: a loss spike
    interval: 1m
    input_series:
      - {series: 'goodput_incident_timestamp_seconds{run="bad", kind="loss_spike"}', values: 60x30}
    alert_rule_test:
      - eval_time: 2m
        alertname: GoodputLossSpike
        exp_alerts:
          - exp_labels: {run: bad, kind: loss_spike, severity: warning}
            exp_annotations:
              summary: "bad: the loss has spiked"
              description: "`goodput report` has the step; `goodput rollback` goes back."
      - {eval_time: 20m, alertname: GoodputLossSpike}

  - name: a straggler that stays
    interval: 1m
    input_series:
      - {series: 'goodput_straggler_ratio{run="bad"}', values: 0.25x20}
      - {series: 'goodput_incident_timestamp_seconds{run="bad", kind="straggler", node="n5"}', values: 1x20}
      - {series: 'goodput_straggler_ratio{run="recovered"}', values: 0.25x5 0x15}
      - {series: 'goodput_incident_timestamp_seconds{run="recovered", kind="straggler", node="n5"}', values: 1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: GoodputStraggler
        exp_alerts:
          - exp_labels: {run: bad, node: n5, severity: warning}
            exp_annotations:
              summary: "bad: 25% of each step waits for n5"
              description: "`goodput drain` moves its ranks to a spare."

  - name: a gap between log-probabilities that is wide, or widening
    interval: 1m
    input_series:
      - {series: 'goodput_rl_logprob_gap{run="wide"}', values: 0.3x90}
      - {series: 'goodput_rl_logprob_gap{run="widening"}', values: 0.01x70 0.05x20}
      - {series: 'goodput_rl_logprob_gap{run="steady"}', values: 0.05x90}
      - {series: 'goodput_rl_logprob_gap{run="tiny"}', values: 0.001x70 0.005x20}
    alert_rule_test:
      - eval_time: 85m
        alertname: GoodputLogprobGap
        exp_alerts:
          - exp_labels: {run: wide, severity: warning}
            exp_annotations:
              summary: "wide: sampler and trainer disagree by 0.3 nats a token"
              description: "Check precision, kernels and staleness."
          - exp_labels: {run: widening, severity: warning}
            exp_annotations:
              summary: "widening: sampler and trainer disagree by 0.05 nats a token"
              description: "Check precision, kernels and staleness."

  - name: records
    interval: 1m
    input_series:
      - {series: 'goodput_steps_done_total{run="good"}', values: 0+120x20}
      - {series: 'goodput_snapshot_timestamp_seconds{run="good"}', values: 540x20}
      - {series: 'goodput_recovery_seconds_sum{run="good"}', values: 0 16 32x18}
      - {series: 'goodput_recovery_seconds_count{run="good"}', values: 0 1 2x18}
    promql_expr_test:
      - expr: '{__name__=~"run:.*"}'
        eval_time: 10m
        exp_samples:
          - {labels: 'run:goodput_steps_done:rate5m{run="good"}', value: 2}
          - {labels: 'run:goodput_snapshot_age:seconds{run="good"}', value: 60}
          - {labels: 'run:goodput_recovery_seconds:mean1d{run="good"}', value: 16}
