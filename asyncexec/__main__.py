from asyncexec.cli.main import main

main()
