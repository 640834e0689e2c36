self-hosted-runner:
  labels: [gpu]
config-variables: [NIGHTLY_DATA, NIGHTLY_GPUS, NIGHTLY_IMAGE, NIGHTLY_SUITE]
