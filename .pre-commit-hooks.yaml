# It runs the project's own mutkern, since a checker needs the project's packages.
- id: mutkern
  name: mutkern
  description: Audit the changed kernel lines, or all of them if the checker has changed.
  entry: mutkern audit --since HEAD
  language: system
  pass_filenames: false
  always_run: true
  stages: [pre-commit]
  minimum_pre_commit_version: "3.2.0"
