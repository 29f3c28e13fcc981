# libbase needs only libc, so the plugin can use it. libcore is the whole library with its internals visible.
noinst_LTLIBRARIES += lib/libbase.la lib/libcore.la

lib_libbase_la_SOURCES = \
	lib/base/bytes.c lib/base/bytes.h \
	lib/base/deadline.c lib/base/deadline.h \
	lib/base/error.c lib/base/error.h \
	lib/base/job.c lib/base/job.h \
	lib/base/limits.h \
	lib/base/mark_memory.h \
	lib/base/path.c lib/base/path.h \
	lib/base/process.c lib/base/process.h \
	lib/base/requeue.c lib/base/requeue.h \
	lib/base/text.c lib/base/text.h \
	lib/base/token.c lib/base/token.h

lib_libcore_la_LIBADD = lib/libbase.la $(JANSSON_LIBS) $(NETTLE_LIBS)
lib_libcore_la_SOURCES = \
	lib/agree.c \
	lib/apart.c \
	lib/context.c lib/context.h \
	lib/fetch.c lib/fetch.h \
	lib/latest.c \
	lib/libc.c \
	lib/mark.c lib/mark.h \
	lib/open.c \
	lib/restore.c \
	lib/save.c lib/save.h \
	lib/settings/schedule.c lib/settings/schedule.h \
	lib/settings/settings.c lib/settings/settings.h \
	lib/stop.c lib/stop.h \
	lib/exchange/tcp/direct.c lib/exchange/tcp/direct.h \
	lib/exchange/pmix/fence.c lib/exchange/pmix/fence.h \
	lib/exchange/group.c lib/exchange/group.h \
	lib/exchange/tcp/handshake.c lib/exchange/tcp/handshake.h \
	lib/exchange/inbox.c lib/exchange/inbox.h \
	lib/exchange/launcher.c lib/exchange/launcher.h \
	lib/exchange/files/mailbox.c lib/exchange/files/mailbox.h \
	lib/exchange/files/meeting.c lib/exchange/files/meeting.h \
	lib/exchange/parts.c lib/exchange/parts.h \
	lib/exchange/pmix/link.h \
	lib/exchange/tcp/rendezvous.c lib/exchange/tcp/rendezvous.h \
	lib/exchange/round.c lib/exchange/round.h \
	lib/exchange/route.c lib/exchange/route.h \
	lib/exchange/state.h \
	lib/exchange/tcp/socket.c lib/exchange/tcp/socket.h \
	lib/exchange/pmix/sequence.c lib/exchange/pmix/sequence.h \
	lib/generators/registry.c lib/generators/registry.h \
	lib/generators/states.c lib/generators/states.h \
	lib/manifest/digest.c lib/manifest/digest.h \
	lib/manifest/entry.c lib/manifest/entry.h \
	lib/manifest/head.c lib/manifest/head.h \
	lib/manifest/json.c lib/manifest/json.h \
	lib/manifest/manifest.c lib/manifest/manifest.h \
	lib/manifest/pickle.c lib/manifest/pickle.h \
	lib/store/file.c lib/store/file.h \
	lib/store/lock.c lib/store/lock.h \
	lib/store/mark_file.c lib/store/mark_file.h \
	lib/store/flag_files.c lib/store/flag_files.h \
	lib/store/pruning.c lib/store/pruning.h \
	lib/store/record.c lib/store/record.h \
	lib/store/mark_slots.c lib/store/mark_slots.h \
	lib/store/recorder.c lib/store/recorder.h \
	lib/store/relocation.c lib/store/relocation.h \
	lib/store/search.c lib/store/search.h \
	lib/store/shares.c lib/store/shares.h \
	lib/store/sidecar.c lib/store/sidecar.h \
	lib/store/temporary.c lib/store/temporary.h \
	lib/store/torch_file.c lib/store/torch_file.h
if WITH_PMIX
lib_libcore_la_SOURCES += lib/exchange/pmix/link.c
else
lib_libcore_la_SOURCES += lib/exchange/pmix/absent.c
endif

# nodelete: an exit handler and a signal handler outlive dlclose.
lib_LTLIBRARIES = lib/librngckpt.la
lib_librngckpt_la_SOURCES =
lib_librngckpt_la_LIBADD = lib/libcore.la
lib_librngckpt_la_LDFLAGS = -version-info 0:0:0 -Wl,--version-script=$(srcdir)/lib/rngckpt.map -Wl,-z,nodelete

include_HEADERS = lib/include/rngckpt.h lib/include/rngckpt.hpp lib/include/rngckpt_gsl.h lib/include/rngckpt.f90
noinst_HEADERS = lib/include/rngckpt_private.h
pkgconfig_DATA = lib/rngckpt.pc
EXTRA_DIST += lib/rngckpt.map
