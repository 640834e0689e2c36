name: nightly

# Never on pull requests: their code must not reach the GPU runners.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the new baseline
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  nightly:
    # Another branch must not move the baselines, and a fork has no such runner.
    if: github.ref_name == (github.event.repository.default_branch || github.ref_name) && !github.event.repository.fork
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Measure and gate
        env:
          ACCEPT: ${{ inputs.accept && '1' || '' }}
        # The baselines are outside the workspace, which each checkout cleans.
        run: make nightly GPUS=8 OUT=results/night STATE="$HOME/.local/state/scalemark/nightly"
      - name: Job summary
        if: always() && hashFiles('results/night/summary.md') != ''
        run: cat results/night/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly-${{ github.run_number }}-${{ github.run_attempt }}
          path: results/night
