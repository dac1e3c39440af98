from mutkern.cli import main

main()
