from presk.cli.main import main

main()
