export function GET(request) {
  return Response.redirect(new URL("/?redirected", request.url));
}
