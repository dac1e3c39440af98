name: mutkern
description: Fail a pull request that weakens the checker of your GPU kernels. Needs no GPU.
branding:
  icon: target
  color: green
inputs:
  arguments:
    description: For `mutkern audit`. Quotes group words; nothing else is expanded. By default, [tool.mutkern] decides.
    default: ""
  working-directory:
    description: Where the audit runs.
    default: .
  cache-key:
    description: Keeps the caches of a matrix's jobs apart. Give each shard its own.
    default: whole
  cache-limit:
    description: The most that the cache may hold.
    default: 2G
runs:
  using: composite
  steps:
    # Into the job's own Python, since a checker needs the project's packages.
    - name: Install mutkern
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Restore the cache
      id: cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/mutkern
        key: mutkern-${{ github.job }}-${{ inputs.cache-key }}--${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: mutkern-${{ github.job }}-${{ inputs.cache-key }}--
    - name: Audit
      shell: python
      working-directory: ${{ inputs.working-directory }}
      env:
        MUTKERN_ARGUMENTS: ${{ inputs.arguments }}
        MUTKERN_CACHE: ${{ runner.temp }}/mutkern
        MUTKERN_CACHE_LIMIT: ${{ inputs.cache-limit }}
      run: |
        import os, shlex, sys
        words = shlex.split(os.environ["MUTKERN_ARGUMENTS"])
        os.execv(sys.executable, [sys.executable, "-P", "-m", "mutkern", "audit", *words])
    # Also when the gate fails, since that is when the job is run again.
    - name: Save the cache
      if: always() && steps.cache.outputs.cache-primary-key != ''
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/mutkern
        key: ${{ steps.cache.outputs.cache-primary-key }}
