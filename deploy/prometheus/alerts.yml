# Example alert rules for a Prometheus job named "fedmdd". docs/monitoring.md has the scrape settings.
groups:
  - name: fedmdd
    rules:
      - alert: FedmddServerDown
        expr: up{job="fedmdd"} == 0 or fedmdd_server_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The fedmdd server is not running. A run under way resumes when it is started again.

      - alert: FedmddQuorumLost
        expr: fedmdd_warning{kind="quorum"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Too few sites answer, so the run is paused. The dashboard names them.

      - alert: FedmddRunFailed
        expr: fedmdd_runs{state="failed"} > fedmdd_runs{state="failed"} offset 30m
        labels: {severity: critical}
        annotations:
          summary: A run failed in the last half hour. `fedmdd run show` says why.

      - alert: FedmddRunStuck
        expr: >-
          time() - fedmdd_run_last_event_timestamp_seconds > 1800
          and on (instance, run) fedmdd_run_info{state="running", stage="training"}
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has finished no round for half an hour.

      - alert: FedmddNotLearning
        expr: fedmdd_warning{kind=~"diverging|stalled"} and on (instance) fedmdd_run_info{state="running"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The loss is {{ $labels.kind }}.

      - alert: FedmddSiteOffline
        expr: fedmdd_site_online == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has been offline for 15 minutes."

      - alert: FedmddSiteAlwaysLate
        expr: fedmdd_warning{kind="late"} and on (instance) fedmdd_run_info{state="running"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} holds up most rounds."

      - alert: FedmddCertificateExpiring
        expr: fedmdd_warning{kind="certificate"}
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.site }} is about to expire, or has expired.
