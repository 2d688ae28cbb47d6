/* Preloaded, this makes stat() block for good under $HUNG_FOLDER, as a dead NFS server does, and moves
 * the wall clock by $CLOCK_SHIFT seconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void hang_if_under(const char *path) {
    const char *folder = getenv("HUNG_FOLDER");
    while (folder && !strncmp(path, folder, strlen(folder))) pause();
}

int stat64(const char *path, void *out) {
    hang_if_under(path);
    return ((int (*)(const char *, void *))dlsym(RTLD_NEXT, "stat64"))(path, out);
}

/* What a Python built against glibc before 2.33 calls. */
int __xstat64(int version, const char *path, void *out) {
    hang_if_under(path);
    return ((int (*)(int, const char *, void *))dlsym(RTLD_NEXT, "__xstat64"))(version, path, out);
}

int clock_gettime(clockid_t clock, struct timespec *out) {
    int status = ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime"))(clock, out);
    if (clock == CLOCK_REALTIME && getenv("CLOCK_SHIFT")) out->tv_sec += atol(getenv("CLOCK_SHIFT"));
    return status;
}
