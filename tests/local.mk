# `make check` runs the unit tests. The other suites need an installed tree, and ./dev test runs them.
if HAVE_CMOCKA
check_LTLIBRARIES = tests/unit/libsupport.la
tests_unit_libsupport_la_SOURCES = tests/unit/support.c tests/unit/support.h
tests_unit_libsupport_la_LIBADD = plugin/liblogic.la lib/libcore.la $(CMOCKA_LIBS) -lpthread
AM_CPPFLAGS += $(CMOCKA_CFLAGS) -DGOLDEN_RUN='"$(abs_srcdir)/tests/golden/v1/run.json"'
LDADD = tests/unit/libsupport.la

unit_tests = \
	tests/unit/test_agree tests/unit/test_allocation tests/unit/test_check tests/unit/test_direct tests/unit/test_latest \
	tests/unit/test_plugin tests/unit/test_ranks tests/unit/test_restore tests/unit/test_runs tests/unit/test_usage
tests_unit_test_allocation_LDFLAGS = -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=json_loadb
check_PROGRAMS += $(unit_tests)
TESTS += $(unit_tests)
else
check-local:
	@echo "make check needs cmocka (Debian: libcmocka-dev); install it and run configure again" >&2; exit 1
endif

EXTRA_DIST += tests/assertions.bash tests/cli tests/cluster tests/fuzz tests/golden tests/network tests/programs
