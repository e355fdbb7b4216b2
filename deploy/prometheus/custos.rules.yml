# Example alerting rules. They assume the scrape jobs custos-collector, custos-node, custos-follow and custos-archive.
groups:
  - name: custos
    rules:
      - alert: CustosEvidenceAtStake
        expr: custos_collector_open_alerts{kind=~"tampered|missing|fork|source-rewritten|unreadable|invariant-broken"} > 0
        labels: {severity: critical}
        annotations: {summary: "Custos has an open {{ $labels.kind }} alert; run custos-admin alerts"}
      - alert: CustosOpenAlert
        expr: custos_collector_open_alerts{kind!~"tampered|missing|fork|source-rewritten|unreadable|invariant-broken"} > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Custos has an open {{ $labels.kind }} alert; run custos-admin alerts"}
      - alert: CustosNoCollector
        expr: absent(up{job="custos-collector"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No Custos collector is up, so nothing is reported or repaired"}
      - alert: CustosNoticesStuck
        expr: custos_collector_undelivered_notices > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Custos cannot notify {{ $labels.destination }}"}
      - alert: CustosNodeCannotWrite
        expr: custos_node_committing == 0 or custos_node_keeping_replicas == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write; is its disk full?"}
      - alert: CustosNodeDeclines
        expr: custos_node_declined_origins > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has no room for some peers' blocks; run custos-node status"}
      - alert: CustosSourceFailing
        expr: custos_node_failing_inputs > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot read {{ $labels.source }}; run custos-node status"}
      - alert: CustosRecordsLate
        expr: rate(custos_node_late_records_total[15m]) > ignoring(stage) 0.01 * rate(custos_node_delay_seconds_count{stage="enclave"}[15m])
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of {{ $labels.instance }}'s records miss the deadline; run custos-node status"}
      - alert: CustosRulesStuck
        expr: custos_node_adaptive_working == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot switch its audit rules; run custos-node status"}
      - alert: CustosCollectorKnowsNoNode
        expr: custos_collector_nodes == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} watches no node; enrol one, or run custos-admin restore"}
      - alert: CustosFollowerUnhealthy
        expr: custos_follow_healthy == 0 or up{job="custos-follow"} == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Records are not all flowing on from {{ $labels.instance }}; its /health says why"}
      - alert: CustosArchiverUnhealthy
        expr: custos_archive_healthy == 0 or up{job="custos-archive"} == 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is not archiving everything; its /health says why"}
      - alert: CustosArchiveLacksBlocks
        expr: increase(custos_archive_losses_total[1d]) > 0
        labels: {severity: warning}
        annotations: {summary: "The archive will never have some blocks; the log of {{ $labels.instance }} names them"}
