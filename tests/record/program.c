/* Makes known calls. The first argument chooses which. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void dgemm_(char *, char *, INT *, INT *, INT *, double *, double *, INT *, double *, INT *,
            double *, double *, INT *, size_t, size_t);
void dpotrf_(char *, INT *, double *, INT *, INT *, size_t);
void dgeqrf_(INT *, INT *, double *, INT *, double *, double *, INT *, INT *);
void cblas_dgemm(int, int, int, INT, INT, INT, double, double *, INT, double *, INT, double,
                 double *, INT);
void cblas_dtrsm(int, int, int, int, int, INT, INT, double, double *, INT, double *, INT);
void cblas_zherk(int, int, int, INT, INT, double, double *, INT, double, double *, INT);
void cblas_sgemv(int, int, INT, INT, float, float *, INT, float *, INT, float, float *, INT);
double cblas_ddot(INT, double *, INT, double *, INT);
double _Complex zdotc_(INT *, double *, INT *, double *, INT *);
INT idamax_(INT *, double *, INT *);

static double a[40000], b[40000], c[40000];
static float s[100];

static void *dots(void *unused) {
    for (int i = 0; i < 20000; i++)
        cblas_ddot(1 + i % 100, a, 1, b, 1);
    return unused;
}

static void interfaces(void) {
    INT m = 5, n = 4, k = 3, one = 1, order = 200, query = -1, info;
    double alpha = 1.5, zero = 0;
    dgemm_("n", "c", &m, &n, &k, &alpha, a, &m, b, &n, &zero, c, &m, 1, 1);
    cblas_dgemm(101, 112, 111, 7, 6, 2, 0.5, a, 7, b, 6, 2, c, 6);
    cblas_dtrsm(101, 141, 122, 112, 132, 3, 9, 1, a, 3, c, 9);
    cblas_zherk(101, 121, 111, 4, 2, 1, a, 2, 0, c + 100, 4);
    cblas_sgemv(101, 111, 2, 8, 1, s, 8, s + 20, 1, 0, s + 40, 1);
    dgeqrf_(&m, &n, a, &m, b, c + 200, &query, &info);
    double _Complex z = zdotc_(&m, a, &one, b, &one);
    printf("%a %a %a %a %d\n", c[1], c[102], __real__ z, __imag__ z, (int)idamax_(&order, a, &one));
    for (int i = 0; i < order; i++)
        a[i * (order + 1)] = 300;
    dpotrf_("U", &order, a, &order, &info, 1);
    printf("%a\n", a[39999]);
}

int main(int count, char **words) {
    for (int i = 0; i < 40000; i++)
        a[i] = b[39999 - i] = (i * 37 % 101) / 101.0;
    if (count < 2) {
        interfaces();
    } else if (!strcmp(words[1], "together")) {
        pthread_t thread;
        dots(NULL);
        int is_parent = fork();
        pthread_create(&thread, NULL, dots, NULL);
        dots(NULL);
        pthread_join(thread, NULL);
        if (is_parent)
            wait(NULL);
    } else if (!strcmp(words[1], "sizes")) {
        for (int n = 1; n <= atoi(words[2]); n++)
            cblas_ddot(n, a, 1, b, 1);
    } else {
        dots(NULL);
        if (!strcmp(words[1], "killed"))
            raise(SIGKILL);
        puts("ready");
        fflush(stdout);
        return getchar();
    }
    return 0;
}
