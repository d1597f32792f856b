from nnsched._cli import main

main()
