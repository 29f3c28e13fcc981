bin_PROGRAMS += cli/rng-ckpt
AM_CPPFLAGS += -DPLUGIN_PATH='"$(plugindir)/rng_ckpt.so"'
cli_rng_ckpt_LDADD = plugin/liblogic.la lib/libcore.la
cli_rng_ckpt_SOURCES = \
	cli/cli.h \
	cli/diff.c \
	cli/doctor.c \
	cli/doctor.h \
	cli/doctor_plugin.c \
	cli/doctor_plugstack.c \
	cli/doctor_report.c \
	cli/doctor_run.c \
	cli/doctor_slurm.c \
	cli/doctor_task.c \
	cli/latest.c \
	cli/load.c \
	cli/main.c \
	cli/print.c \
	cli/show.c \
	cli/verify.c
