AC_PREREQ([2.69])
AC_INIT([rng-ckpt], [0.2.0])
AC_CONFIG_SRCDIR([lib/include/rngckpt.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([build-aux/m4])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_LN_S
AM_PROG_AR
LT_INIT([disable-static])
m4_ifndef([PKG_PROG_PKG_CONFIG], [m4_fatal([pkg-config is missing (Debian: pkg-config)])])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

# Everything that is missing is named at the end, in one message.
missing=
AC_DEFUN([RNGCKPT_MISSING], [missing="$missing
  $1"])

PKG_CHECK_MODULES([JANSSON], [jansson >= 2.11], [],
    [RNGCKPT_MISSING([jansson 2.11 or later (Debian: libjansson-dev; RHEL: jansson-devel)])])
PKG_CHECK_MODULES([NETTLE], [nettle >= 3.4], [],
    [RNGCKPT_MISSING([nettle 3.4 or later (Debian: nettle-dev; RHEL: nettle-devel)])])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes],
    [have_cmocka=no; AC_MSG_WARN([cmocka is missing (Debian: libcmocka-dev); make check will fail without it])])
AC_SEARCH_LIBS([dlopen], [dl])
AC_SEARCH_LIBS([sem_timedwait], [pthread])
AC_SEARCH_LIBS([pthread_create], [pthread])

# RNGCKPT_HEADER(header, cppflags, text if it is missing)
AC_DEFUN([RNGCKPT_HEADER], [
    saved_CPPFLAGS=$CPPFLAGS
    CPPFLAGS="$2 -D_GNU_SOURCE $CPPFLAGS"
    AC_CHECK_HEADER([$1], [], [RNGCKPT_MISSING([$3])])
    CPPFLAGS=$saved_CPPFLAGS
])

AC_ARG_WITH([pmix],
    [AS_HELP_STRING([--with-pmix=PREFIX], [where PMIx is installed; --without-pmix leaves the PMIx exchange out])],
    [], [with_pmix=yes])
AS_CASE([$with_pmix],
    [no], [],
    [yes], [PMIX_CFLAGS=`$PKG_CONFIG --cflags pmix 2>/dev/null | sed 's/-I/-isystem /g; s|-isystem /usr/include | |'`
            PMIX_LIBDIR=`$PKG_CONFIG --variable=libdir pmix 2>/dev/null`],
    [PMIX_CFLAGS="-isystem $with_pmix/include"
     PMIX_LIBDIR=$with_pmix/lib
     AS_IF([test -e "$with_pmix/lib64/libpmix.so.2"], [PMIX_LIBDIR=$with_pmix/lib64])
     AS_IF([test -e "$with_pmix/include/pmix.h"], [], [RNGCKPT_MISSING([$with_pmix/include/pmix.h (see --with-pmix)])])])
AS_IF([test "$with_pmix" != no],
    [RNGCKPT_HEADER([pmix.h], [$PMIX_CFLAGS],
        [PMIx (Debian: libpmix-dev; RHEL: pmix-devel; or use --with-pmix=PREFIX or --without-pmix)])])
AC_SUBST([PMIX_CFLAGS])
AC_SUBST([PMIX_LIBDIR])

AC_ARG_WITH([slurm],
    [AS_HELP_STRING([--with-slurm=PREFIX], [where Slurm is installed; --without-slurm leaves the plugin out])],
    [], [with_slurm=yes])
SLURM_BINDIR=/usr/bin
AS_CASE([$with_slurm],
    [yes|no], [],
    [SLURM_CFLAGS="-isystem $with_slurm/include"
     SLURM_BINDIR=$with_slurm/bin
     AS_IF([test -e "$with_slurm/include/slurm/spank.h"], [],
         [RNGCKPT_MISSING([$with_slurm/include/slurm/spank.h (see --with-slurm)])])
     AS_IF([test "$with_slurm" = /usr], [SLURM_CFLAGS=])])
AS_IF([test "$with_slurm" != no],
    [RNGCKPT_HEADER([slurm/spank.h], [$SLURM_CFLAGS],
        [Slurm (Debian: libslurm-dev; RHEL: slurm-devel; or use --with-slurm=PREFIX or --without-slurm)])])
AC_SUBST([SLURM_CFLAGS])
AC_SUBST([SLURM_BINDIR])

AC_ARG_WITH([plugindir],
    [AS_HELP_STRING([--with-plugindir=DIR], [where rng_ckpt.so goes @<:@LIBDIR/slurm@:>@])],
    [plugindir=$withval], [plugindir='${libdir}/slurm'])
AC_SUBST([plugindir])

WARNINGS="-Wall -Wextra -Wshadow -Wformat=2 -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla"
AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

AS_IF([test -n "$missing"], [AC_MSG_ERROR([these are missing:$missing])])

AM_CONDITIONAL([WITH_PMIX], [test "$with_pmix" != no])
AM_CONDITIONAL([WITH_SLURM], [test "$with_slurm" != no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])
AC_CONFIG_FILES([Makefile lib/rngckpt.pc])
AC_OUTPUT
