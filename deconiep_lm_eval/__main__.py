from deconiep_lm_eval.cli.main import main

main()
