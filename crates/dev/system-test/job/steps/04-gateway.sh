# shellcheck shell=bash
# The gateway's unit can take port 443, and reach the node's socket. `cargo xtask gateway-test` has the rest.

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=web-1 -out certificate.pem -keyout key.pem 2>/dev/null
install -m 640 -g custos-gateway certificate.pem key.pem /etc/custos/
sed -i 's/^module.*/module = "webdav"/; s/:8080/:80/' /etc/custos/gateway.toml
printf '[sources.dav]\nkind = "gateway"\n' >/etc/custos/conf.d/gateway.toml
custos-node reload
custos-gateway check >/dev/null
systemctl start nginx
systemctl --quiet enable --now custos-gateway
get() {
    printf 'GET /absent HTTP/1.1\r\nHost: web-1\r\nConnection: close\r\n\r\n' | openssl s_client -quiet -connect 127.0.0.1:443
}
eventually says 'custos-record: web-1/dav/' get
systemctl stop nginx
