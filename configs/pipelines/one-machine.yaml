# stageline run MODEL PROMPT --config configs/pipelines/one-machine.yaml
stages: 2
quantize: q8_0
context: 4096
