"""The pipeline on AWS: a Step Functions state machine of Batch jobs, and the CloudFormation stack around it."""
