# Prometheus alert rules. Add this file to `rule_files`.
groups:
  - name: concordia
    rules:
      - alert: ConcordiaUnhealthy
        expr: concordia_healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No GPU process passes the health check."}
      - alert: ConcordiaRecoveryRefused
        expr: increase(concordia_events_total{event=~"refused|server_engine_lost"}[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "A recovery or an engine restart was refused. See the incident report."}
      - alert: ConcordiaUnprotected
        expr: max by (job, instance) (concordia_process_state{state="protected"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No process is protected. `concordia status` gives the reason."}
      - alert: ConcordiaRepeatedFaults
        expr: increase(concordia_faults_total{injected="false"}[1h]) > 3
        labels: {severity: warning}
        annotations: {summary: "Recoveries are hiding a failing GPU or a bug."}
      - alert: ConcordiaRequestIsolated
        expr: increase(concordia_events_total{event="isolated"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A request causes faults. The incident report has its id."}
      - alert: ConcordiaRestarts
        expr: increase(concordia_events_total{event=~"restart|server_engine_died"}[1h]) > 2
        labels: {severity: warning}
        annotations: {summary: "The command or its engine keeps dying."}
      - alert: ConcordiaCheckpointOverhead
        expr: rate(concordia_checkpoint_pause_seconds_sum[5m]) > 0.02
        for: 15m
        labels: {severity: info}
        annotations: {summary: "Checkpoints take over 2% of a GPU's time."}
