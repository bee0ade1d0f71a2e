groups:
  - name: podserve
    rules:
      - alert: PodserveDown
        expr: up{job="podserve"} == 0 or podserve:healthy == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no replica that takes requests."
          description: "`podserve status` says what each replica waits for."

      - alert: PodserveLateCompile
        expr: increase(podserve:compilations_after_warmup_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} compiled a graph after warm-up."
          description: >-
            Every stream of that replica paused meanwhile. Without --enforce-eager this is a fault
            in podserve.

      - alert: PodserveFailover
        expr: increase(podserve:failovers_total[10m]) > 0
        labels:
          severity: info
        annotations:
          summary: "A replica of {{ $labels.model_name }} failed or was drained."
          description: "Its requests resumed. `podserve status` gives the reason."

      - alert: PodserveRepeatedFailovers
        expr: increase(podserve:failovers_total[1h]) > 3
        labels:
          severity: warning
        annotations:
          summary: "Replicas of {{ $labels.model_name }} keep failing."
          description: "Each rebuild takes a replica away for the length of a warm-up."

      - alert: PodserveQueueGrowing
        expr: >-
          vllm:num_requests_waiting > vllm:num_requests_running / 2
          and deriv(vllm:num_requests_waiting[10m]) > 0 and podserve:replicas_ready > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Requests for {{ $labels.model_name }} arrive faster than they finish."
          description: >-
            Add replicas, or raise --max-replicas. Past --max-queued-requests, new requests get a 429.

      - alert: PodserveRefusingRequests
        expr: rate(podserve:request_failure_total{reason=~"overloaded|unavailable"}[5m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} turns requests away as {{ $labels.reason }}."
          description: "The queue is full, or no replica came back within --recovery-timeout."

      # Probes and the live page are left out: they get a 503 whenever PodserveDown is about to fire.
      - alert: PodserveServerErrors
        expr: >-
          sum without (route, status) (rate(podserve:http_requests_total{
            route!~"/|/ui/.*|/health|/metrics|/status|other", status=~"5.."}[5m]))
          / sum without (route, status) (rate(podserve:http_requests_total{
            route!~"/|/ui/.*|/health|/metrics|/status|other"}[5m]))
          > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model_name }} answers more than 1% of its requests with a 5xx."
          description: "The request log has the error_code of each."

      - alert: PodserveClientErrors
        expr: >-
          sum without (route) (rate(podserve:http_requests_total{
            route!~"/|/ui/.*|/health|/metrics|/status|other", status=~"4.."}[5m]))
          / ignoring (status) group_left
          sum without (route, status) (rate(podserve:http_requests_total{
            route!~"/|/ui/.*|/health|/metrics|/status|other"}[5m]))
          > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over a quarter of the requests for {{ $labels.model_name }} get a {{ $labels.status }}."
          description: >-
            401 is a wrong key, 404 a wrong model name, 429 too much load, and 499 a client that left
            before its reply. For a 400, the request log names the field.

      - alert: PodservePromptsGrew
        expr: >-
          histogram_quantile(0.5, rate(vllm:request_prompt_tokens_bucket[30m]))
          > 4 * histogram_quantile(0.5, rate(vllm:request_prompt_tokens_bucket[1d] offset 1h))
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "The median prompt of {{ $labels.model_name }} is four times that of the last day."
          description: "Longer prompts take more KV, and delay every request's first token."
