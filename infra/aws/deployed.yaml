name: handbook
home: s3://example-lakemill/home
sources:
- name: docs
  path: s3://example-lake/handbook
catalog:
  type: glue
mlflow:
  tracking_uri: ${MLFLOW_TRACKING_URI}
model:
  layers: 12
  hidden: 768
  heads: 12
train:
  steps: 20000
  seq_len: 1024
  global_batch: 256
  micro_batch: 8
  lr: 0.0006
  checkpoint_every: 500
  launcher: batch
parallel:
  data: 8
  zero: 1
retrain:
  schedule: 0 3 * * 1
cluster:
  image: 123456789012.dkr.ecr.eu-west-1.amazonaws.com/lakemill:0.1.0
  nodes: 2
  cpus: 16
  memory_gib: 64
aws:
  secrets:
    MLFLOW_TRACKING_TOKEN: arn:aws:secretsmanager:eu-west-1:123456789012:secret:mlflow-AbCdEf
