from scarabs.cli import main

main()
