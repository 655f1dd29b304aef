# A pipeline for Kubernetes. rbac.yaml and pipeline.yaml beside it are made from this file:
#   lakemill infra render infra/kubernetes -c infra/kubernetes/example.yaml
name: handbook
home: s3://example-lakemill/home
sources:
  - {name: docs, path: s3://example-lake/handbook}
catalog: {type: rest, uri: "http://iceberg.data.svc:8181"}
mlflow: {tracking_uri: "http://mlflow.mlflow.svc:5000"}
model: {layers: 12, hidden: 768, heads: 12}
train:
  {steps: 20000, seq_len: 1024, global_batch: 256, micro_batch: 8, lr: 6.0e-4, checkpoint_every: 500, launcher: kubernetes}
parallel: {data: 8, zero: 1}
retrain: {schedule: "0 3 * * 1"}
cluster:
  image: registry.example.com/lakemill:0.1.0
  nodes: 2 # of four GPUs each
  cpus: 16
  memory_gib: 64
kubernetes:
  env_from: lakemill-env # a Secret with the S3 keys
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
