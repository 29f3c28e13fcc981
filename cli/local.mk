bin_PROGRAMS += cli/rng-ckpt
cli_rng_ckpt_LDADD = lib/libcore.la
cli_rng_ckpt_SOURCES = \
	cli/cli.h \
	cli/diff.c \
	cli/latest.c \
	cli/load.c \
	cli/main.c \
	cli/print.c \
	cli/show.c \
	cli/verify.c
