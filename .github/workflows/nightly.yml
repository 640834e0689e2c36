# Optional repository variables: NIGHTLY_SUITE, NIGHTLY_GPUS, NIGHTLY_DATA and NIGHTLY_IMAGE.
# See "The nightly gate" in docs/compare.md.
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
    # With no image, the job runs on the runner itself.
    container:
      image: ${{ vars.NIGHTLY_IMAGE }}
      options: >-
        --gpus all --shm-size 8g
        ${{ vars.NIGHTLY_DATA && format('--volume "{0}:{0}:ro"', vars.NIGHTLY_DATA) || '' }}
      # A container's home folder is emptied after each job.
      volumes:
        - scalemark:/var/lib/scalemark
      env:
        NIGHTLY_STATE: /var/lib/scalemark/nightly
        XDG_CACHE_HOME: /var/lib/scalemark/cache
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Measure and gate
        env:
          SUITE: ${{ vars.NIGHTLY_SUITE || 'nightly' }}
          GPUS: ${{ vars.NIGHTLY_GPUS }}
          DATA: ${{ vars.NIGHTLY_DATA }}
          ACCEPT: ${{ inputs.accept && '1' || '' }}
          SCHEDULED: ${{ github.event_name == 'schedule' && '1' || '' }}
        # The baselines are outside the workspace, which each checkout cleans.
        run: make nightly SUITE="$SUITE" OUT=results/night STATE="${NIGHTLY_STATE:-$HOME/.local/state/scalemark/nightly}"
      - name: Job summary
        if: always() && hashFiles('results/night/summary.md') != ''
        run: cat results/night/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: nightly-${{ github.run_number }}-${{ github.run_attempt }}
          path: results/night
