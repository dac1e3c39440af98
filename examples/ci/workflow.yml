name: checker
on: pull_request
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # --since needs the base commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install .
      - uses: OWNER/mutkern@main
        with:
          arguments: --since ${{ github.event.pull_request.base.sha }} --baseline mutkern-baseline.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: mutkern
          path: mutkern.out/report.*
