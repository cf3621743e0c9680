/* Loaded by LD_PRELOAD into each process of a rank that is not Python. See handler.py.
 *
 * It does nothing until the process gets a fatal signal, or exits or aborts between MPI_Init and MPI_Finalize. It then
 * tells the supervisor, and waits while that reads the stack from outside. Afterwards the process ends as it would have.
 *
 * A container may have an older C library than this was built with, and one missing symbol would keep every program
 * there from starting. So this is linked to no library, and uses only functions that all have: no fstat or atoi.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <ucontext.h>
#include <unistd.h>

#define PATIENCE_MS 15000
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* These are null where the process lacks them. */
extern int MPI_Initialized(int *answer) __attribute__((weak));
extern int MPI_Finalized(int *answer) __attribute__((weak));
extern int Py_IsInitialized(void) __attribute__((weak));
#pragma weak on_exit
#pragma weak dlopen
#pragma weak dlsym
#pragma weak _r_debug

static const int fatal_signals[] = {SIGSEGV, SIGABRT, SIGBUS, SIGFPE, SIGILL};
static struct sockaddr_un supervisor = {.sun_family = AF_UNIX};
static socklen_t supervisor_size;
static long first_pid; /* A child that is forked has a copy of MPI's state, but is no member of the job. */
static char spare_stack[128 * 1024]; /* A handler cannot run on a stack that has overflowed. */

static int is_fatal(int number) {
    for (size_t index = 0; index < COUNT(fatal_signals); index++) {
        if (fatal_signals[index] == number) return 1;
    }
    return 0;
}

static int has_default_action(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL;
}

static int signal_this_thread(int number) {
    return syscall(SYS_tgkill, syscall(SYS_getpid), syscall(SYS_gettid), number);
}

static int is_in_mpi(void) {
    int initialized = 0, finalized = 0;
    if (!MPI_Initialized || !MPI_Finalized || syscall(SYS_getpid) != first_pid) return 0;
    MPI_Finalized(&finalized);
    if (!finalized) MPI_Initialized(&initialized);
    return initialized;
}

/* Report a signal, or else an exit code, and wait until the supervisor hangs up. Without one, return at once. */
static void wait_for_supervisor(int number, int code, int aborted) {
    int message[] = {number, code, aborted, is_in_mpi()};
    struct pollfd link = {.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), .events = POLLIN};
    if (link.fd < 0) return;
    if (connect(link.fd, (struct sockaddr *)&supervisor, supervisor_size) == 0 &&
        send(link.fd, message, sizeof message, MSG_NOSIGNAL) == sizeof message) {
        sigset_t all, before; /* A timer would end the wait, or renew it for ever. */
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, &before);
        poll(&link, 1, PATIENCE_MS);
        sigprocmask(SIG_SETMASK, &before, NULL);
    }
    close(link.fd);
}

/* A call through a bad pointer ends where there is no code, and so nothing to unwind by. Show the call in its place. */
static void step_back_from_bad_call(mcontext_t *state, void *bad_address) {
#ifdef __x86_64__
    if (state->gregs[REG_RIP] != (greg_t)bad_address) return;
    state->gregs[REG_RIP] = *(greg_t *)state->gregs[REG_RSP] - 1;
    state->gregs[REG_RSP] += sizeof(greg_t);
#else
    (void)state, (void)bad_address;
#endif
}

static void on_fatal_signal(int number, siginfo_t *cause, void *context) {
    struct sigaction by_default = {.sa_handler = SIG_DFL};
    if (number == SIGSEGV && cause && context) { /* A program's own handler may call this with neither. */
        mcontext_t *state = &((ucontext_t *)context)->uc_mcontext, at_crash = *state;
        step_back_from_bad_call(state, cause->si_addr);
        wait_for_supervisor(number, 0, 0);
        *state = at_crash;
    } else {
        wait_for_supervisor(number, 0, 0);
    }
    sigaction(number, &by_default, NULL);
    signal_this_thread(number); /* It arrives as this returns, so a core file shows the crash and not the handler. */
}

/* This runs after the program's own exit handlers, one of which may call MPI_Finalize. */
static void on_any_exit(int code, void *unused) {
    (void)unused;
    if (is_in_mpi()) wait_for_supervisor(0, code & 0xff, 0);
}

typedef int Abort(void *communicator, int code);

/* Report an MPI abort, then call the function that ours has replaced. Slurm and MPICH's mpirun kill the supervisors as
 * soon as they hear of an abort, and Open MPI's mpirun may lose its report. */
static int report_abort(const char *name, Abort *ours, void *communicator, int code) {
    if (ftrylockfile(stdout) == 0) { /* An abort drops what C holds back: such as a message with no line end. */
        fflush(stdout);
        funlockfile(stdout);
    }
    if (is_in_mpi()) wait_for_supervisor(0, code, 1);
    /* RTLD_NEXT would miss a library that was loaded privately, as by Python. */
    struct link_map *first = &_r_debug && dlopen ? _r_debug.r_map : NULL;
    for (struct link_map *loaded = first; loaded; loaded = loaded->l_next) {
        /* The program itself has no name. An MPI_Abort of its own has called us, and must not be called again. */
        void *library = loaded->l_name[0] ? dlopen(loaded->l_name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        Abort *real = library ? dlsym(library, name) : NULL;
        if (real && real != ours) return real(communicator, code);
    }
    _exit(code);
}

int MPI_Abort(void *communicator, int code) { return report_abort("MPI_Abort", MPI_Abort, communicator, code); }

/* Fortran's bindings call this one. */
int PMPI_Abort(void *communicator, int code) { return report_abort("PMPI_Abort", PMPI_Abort, communicator, code); }

/* Open MPI calls this when an MPI call has failed. */
int ompi_mpi_abort(void *communicator, int code) {
    return report_abort("ompi_mpi_abort", ompi_mpi_abort, communicator, code);
}

/* A runtime such as gfortran's replaces our handler. Its own prints a report, restores the default, and calls this. */
int raise(int number) {
    if (is_fatal(number) && has_default_action(number)) wait_for_supervisor(number, 0, 0);
    return signal_this_thread(number);
}

/* AddressSanitizer would refuse to start, because this library is loaded before it. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* Take the signals that nobody else has. A handler that the program installs later replaces ours. */
static void catch_fatal_signals(void) {
    stack_t present, spare = {.ss_sp = spare_stack, .ss_size = sizeof spare_stack};
    if (sigaltstack(NULL, &present) == 0 && (present.ss_flags & SS_DISABLE)) sigaltstack(&spare, NULL);
    struct sigaction action = {.sa_sigaction = on_fatal_signal, .sa_flags = SA_ONSTACK | SA_SIGINFO};
    for (size_t index = 0; index < COUNT(fatal_signals); index++) {
        if (has_default_action(fatal_signals[index])) sigaction(fatal_signals[index], &action, NULL);
    }
}

/* Write whole lines at once to the log's pipe, as to mpirun's terminal. A crash would lose what C holds back. */
static void flush_each_line_of_the_log(void) {
    struct stat out, err;
    if (syscall(SYS_fstat, STDOUT_FILENO, &out) || syscall(SYS_fstat, STDERR_FILENO, &err)) return;
    if (S_ISFIFO(out.st_mode) && out.st_dev == err.st_dev && out.st_ino == err.st_ino) setvbuf(stdout, NULL, _IOLBF, 0);
}

/* Put our folder back on the PYTHONPATH of a Python, since job scripts often replace that: see inner/connections.py. */
static void keep_python_watched(void) {
    static char joined[8192];
    const char *ours = getenv("RANKWISE_PYTHON_STARTUP"), *theirs = getenv("PYTHONPATH");
    if (!ours || !Py_IsInitialized || (theirs && strstr(theirs, ours))) return;
    if (!theirs) theirs = "";
    int length = snprintf(joined, sizeof joined, "%s%s%s", ours, *theirs ? ":" : "", theirs);
    if (length < (int)sizeof joined) setenv("PYTHONPATH", joined, 1);
}

/* The variable holds the name of the supervisor's abstract socket, which begins with the supervisor's process id. */
__attribute__((constructor)) static void start(void) {
    const char *name = getenv("RANKWISE_CRASH_SOCKET");
    if (!name) return;
    int errno_before = errno;
    size_t length = 0;
    for (; name[length] && length + 1 < sizeof supervisor.sun_path; length++) {
        supervisor.sun_path[length + 1] = name[length];
    }
    supervisor_size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    unsigned long pid = 0;
    for (; *name >= '0' && *name <= '9'; name++) pid = 10 * pid + (*name - '0');
    prctl(PR_SET_PTRACER, pid, 0UL, 0UL, 0UL); /* Where Yama restricts ptrace, a child does not inherit the permission. */
    first_pid = syscall(SYS_getpid);
    if (on_exit && MPI_Initialized) on_exit(on_any_exit, NULL);
    catch_fatal_signals();
    flush_each_line_of_the_log();
    keep_python_watched();
    errno = errno_before;
}
