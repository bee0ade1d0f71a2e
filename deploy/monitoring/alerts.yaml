groups:
  - name: podserve
    rules:
      - alert: PodserveDown
        expr: up{job="podserve"} == 0 or podserve:replicas_ready == 0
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
          and deriv(vllm:num_requests_waiting[10m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Requests for {{ $labels.model_name }} arrive faster than they finish."
          description: "Add replicas. Past --max-queued-requests, new requests get a 429."

      - alert: PodserveRefusingRequests
        expr: rate(podserve:request_failure_total{reason=~"overloaded|unavailable"}[5m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} turns requests away as {{ $labels.reason }}."
          description: "The queue is full, or no replica came back within --recovery-timeout."
