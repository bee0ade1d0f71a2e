# Every ingress pod reports the totals of the whole cluster, so scraping each pod would count them
# several times. One target, the Service, counts them once, and follows an upgrade.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: podserve
    scrape_interval: 15s
    static_configs:
      # NAME-serve-svc.NAMESPACE.svc, once for each RayService.
      - targets: ["podserve-serve-svc.default.svc:8000"]
