/* Breaks a real cuDNN the way ZLUDA does. Load it with LD_PRELOAD.
 *
 * CUDNN_FAULTS      TARGET=MODE, several separated by commas. TARGET is a backend descriptor type, or
 *                   "create" for cudnnCreate. MODE is abort, fail, hang or delay:MILLISECONDS.
 * CUDNN_FAULTS_LOG  A file that gains a line for each target when a process first reaches it.
 *
 * Build with -O2: the dlsym below needs its tail call.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { CREATE = 128, TARGETS };
enum { STATUS_NOT_INITIALIZED = 1001, STATUS_NOT_SUPPORTED = 3000 };
enum mode { HEALTHY, ABORT, FAIL, HANG, DELAY };

static struct {
    enum mode mode;
    long milliseconds;
    atomic_bool logged;
} faults[TARGETS];

/* The whole of `text` as a number, or -1. */
static long number(const char *text) {
    char *end;
    long value = strtol(text, &end, 10);
    return end == text || *end ? -1 : value;
}

static int parse_fault(const char *entry) {
    char name[16], mode[32];
    if (sscanf(entry, " %15[^=]=%31s", name, mode) != 2) return 0;
    int is_create = !strcmp(name, "create");
    long target = is_create ? CREATE : number(name);
    if (target < 0 || (!is_create && target >= CREATE)) return 0;
    if (!strcmp(mode, "abort")) faults[target].mode = ABORT;
    else if (!strcmp(mode, "fail")) faults[target].mode = FAIL;
    else if (!strcmp(mode, "hang")) faults[target].mode = HANG;
    else if (!strncmp(mode, "delay:", 6) && (faults[target].milliseconds = number(mode + 6)) >= 0)
        faults[target].mode = DELAY;
    else return 0;
    return 1;
}

/* A mistyped fault must not pass for a healthy stack. */
__attribute__((constructor)) static void parse_faults(void) {
    const char *wanted = getenv("CUDNN_FAULTS");
    char *copy = strdup(wanted ? wanted : ""), *rest = copy;
    for (char *entry; (entry = strsep(&rest, ","));) {
        if (*entry && !parse_fault(entry)) {
            fprintf(stderr, "CUDNN_FAULTS: cannot read \"%s\"; write it like 12=abort,11=delay:50\n", entry);
            _exit(2);
        }
    }
    free(copy);
}

static void log_once(int target) {
    const char *path = getenv("CUDNN_FAULTS_LOG");
    if (!path || atomic_exchange(&faults[target].logged, 1)) return;
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (file < 0) return;
    if (target == CREATE) dprintf(file, "create\n");
    else dprintf(file, "%d\n", target);
    close(file);
}

static void panic(int target) {
    fputs("thread '<unnamed>' panicked at zluda_dnn\\src\\lib.rs:1365:14:\n", stderr);
    if (target == CREATE) fputs("not implemented\n", stderr);
    else fprintf(stderr, "[ZLUDA] Unknown descriptor type: %d\n", target);
    fputs("panic in a function that cannot unwind\nthread caused non-unwinding panic. aborting.\n", stderr);
    prctl(PR_SET_DUMPABLE, 0); /* The core of a GPU process is gigabytes. */
    abort();
}

/* Acts out the target's fault; true if the call is to return an error. */
static int strike(int target) {
    log_once(target);
    long wait = faults[target].milliseconds;
    struct timespec left = {wait / 1000, wait % 1000 * 1000000};
    if (faults[target].mode == ABORT) panic(target);
    while (faults[target].mode == HANG) pause();
    while (faults[target].mode == DELAY && nanosleep(&left, &left)) {}
    return faults[target].mode == FAIL;
}

typedef void *lookup(void *, const char *);

static lookup *libc_dlsym(void) {
    static _Atomic(lookup *) found;
    static const char *versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
    for (int i = 0; !found && i < 3; i++) found = (lookup *)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
    return found;
}

/* RTLD_NEXT misses a cuDNN that was opened RTLD_LOCAL; its soname finds it however it was opened. */
static void *real(const char *name) {
    static _Atomic(void *) cudnn;
    if (!cudnn) cudnn = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
    void *function = cudnn ? libc_dlsym()(cudnn, name) : NULL;
    if (!function) {
        fprintf(stderr, "cudnn_interposer: %s was called, but libcudnn.so.9 is not loaded\n", name);
        _exit(2);
    }
    return function;
}

static int create_descriptor(int type, void **descriptor) {
    static _Atomic(int (*)(int, void **)) forward;
    if (type >= 0 && type < CREATE && strike(type)) return STATUS_NOT_SUPPORTED;
    if (!forward) forward = real("cudnnBackendCreateDescriptor");
    return forward(type, descriptor);
}

static int create_handle(void **handle) {
    if (strike(CREATE)) return STATUS_NOT_INITIALIZED;
    return ((int (*)(void **))real("cudnnCreate"))(handle);
}

int cudnnBackendCreateDescriptor(int, void **) __attribute__((alias("create_descriptor")));
int cudnnCreate(void **) __attribute__((alias("create_handle")));

/* libcudnn.so.9 looks the same names up in its sub-libraries: only its own entry points are replaced. */
__attribute__((noinline)) static void *replace(void *function, void *ours) {
    Dl_info owner;
    return function && dladdr(function, &owner) && strstr(owner.dli_fname, "libcudnn.so") ? ours : function;
}

/* dlsym on a library's handle ignores LD_PRELOAD, and that is how cffi and ONNX Runtime reach cuDNN. */
void *dlsym(void *restrict library, const char *restrict name) {
    lookup *find = libc_dlsym();
    if (library != RTLD_DEFAULT && library != RTLD_NEXT) {
        if (!strcmp(name, "cudnnBackendCreateDescriptor")) return replace(find(library, name), create_descriptor);
        if (!strcmp(name, "cudnnCreate")) return replace(find(library, name), create_handle);
    }
    return find(library, name); /* A tail call: glibc picks the search scope by the return address. */
}
