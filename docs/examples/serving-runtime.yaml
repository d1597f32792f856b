# For KServe. It has not been run on a cluster. The image is yours to build, with `pip install '.[serve]'`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: nnsched
spec:
  protocolVersions: [v2]
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: triton, version: "2"}
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: nnsched:0.2.0
      # With no token, since the cluster's gateway decides who may call.
      command: [nnsched, serve, --models=/mnt/models, --http=0.0.0.0:8080, --no-token, --cache-dir=/tmp/nnsched]
      # It is ready once all its models have been checked, and never while one of them is broken. So if you add a
      # livenessProbe, use /v2/health/live: with this path, a slow check would get the container restarted.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
