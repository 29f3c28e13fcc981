bin_PROGRAMS += cli/rng-ckpt
AM_CPPFLAGS += -DPLUGIN_PATH='"$(plugindir)/rng_ckpt.so"'
cli_rng_ckpt_LDADD = plugin/liblogic.la lib/libcore.la
cli_rng_ckpt_SOURCES = \
	cli/clean/clean.c \
	cli/clean/clean.h \
	cli/clean/inventory.c \
	cli/clean/queue.c \
	cli/cli.h \
	cli/diff.c \
	cli/doctor/doctor.c \
	cli/doctor/doctor.h \
	cli/doctor/plugin.c \
	cli/doctor/plugstack.c \
	cli/doctor/report.c \
	cli/doctor/run.c \
	cli/doctor/slurm.c \
	cli/doctor/task.c \
	cli/latest.c \
	cli/load.c \
	cli/main.c \
	cli/parting.c \
	cli/print.c \
	cli/rehearse.c \
	cli/show.c \
	cli/snapshot.c \
	cli/status.c \
	cli/verify.c
